//! The one place where errors become ttrpc codes.

use containerd_shim::protos::ttrpc::{self, Code};

/// An error whose kind containerd acts on. Every other error is reported as unknown.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NotFound(String),
    #[error("{0} already exists")]
    Exists(String),
    #[error("{0}")]
    WrongState(String),
    #[error("tiffin does not support {0}")]
    Unsupported(String),
}

pub fn unsupported(what: impl Into<String>) -> anyhow::Error {
    Error::Unsupported(what.into()).into()
}

pub fn to_ttrpc(error: anyhow::Error) -> ttrpc::Error {
    let code = match error.downcast_ref() {
        Some(Error::NotFound(_)) => Code::NOT_FOUND,
        Some(Error::Exists(_)) => Code::ALREADY_EXISTS,
        Some(Error::WrongState(_)) => Code::FAILED_PRECONDITION,
        Some(Error::Unsupported(_)) => Code::INVALID_ARGUMENT,
        None => Code::UNKNOWN,
    };
    ttrpc::Error::RpcStatus(ttrpc::get_status(code, format!("{error:#}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_adds_to_the_message_and_keeps_the_code() {
        let error = anyhow::Error::new(Error::NotFound("there is no task a".into())).context("cannot kill");
        let ttrpc::Error::RpcStatus(status) = to_ttrpc(error) else { panic!("not a status") };
        assert_eq!((status.code(), status.message()), (Code::NOT_FOUND, "cannot kill: there is no task a"));
    }
}
