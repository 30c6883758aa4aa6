//! How much disk space something may take.

use tiffin_store::Budget;

use crate::size::quantity;

/// With less of the disk free, the kubelet by default starts to evict pods.
const PERCENT_TO_LEAVE_FREE: u64 = 15;

/// A Kubernetes quantity, in any case, with or without a space and a `B`.
pub fn parse(text: &str) -> Result<Budget, &'static str> {
    let text = text.trim().to_uppercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim_start();
    let unit = match unit.strip_suffix('B').unwrap_or(unit) {
        "K" => "k".into(),
        unit => unit.replace('I', "i"),
    };
    let bytes = quantity(&format!("{number}{unit}"), 1.0).ok();
    let bytes = bytes.filter(|_| !number.is_empty() && unit.chars().all(char::is_alphabetic));
    let bytes = bytes.ok_or("it is not a size such as 20Gi or 500 MB")?;
    Ok(Budget { bytes, percent_to_leave_free: PERCENT_TO_LEAVE_FREE })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(text: &str) -> Option<u64> {
        parse(text).ok().map(|budget| budget.bytes)
    }

    #[test]
    fn a_size_is_taken_as_people_type_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        let units = [("", 1), ("k", 1000), ("Ki", 1 << 10), ("M", 1_000_000), ("Gi", 1 << 30), ("Ti", 1 << 40)];
        for _ in 0..2000 {
            let (number, (unit, factor)) = (rng.u64(..1000), rng.choice(units).unwrap());
            let [before, between, after] = [(); 3].map(|()| " ".repeat(rng.usize(..2)));
            let text = format!("{before}{number}{between}{unit}{}{after}", "B".repeat(rng.usize(..2)));
            let text = if rng.bool() { text.to_lowercase() } else { text };
            assert_eq!(bytes(&text), Some(number * factor), "{text:?}");
        }
        assert_eq!(bytes("1.5 GiB"), Some(3 << 29));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "Gi", "-1Gi", "inf", "NaN", "10%", "1,5Gi", "1 000M", "2 gigs", "1.2.3G", "5GBB"] {
            assert_eq!(bytes(text), None, "{text:?}");
        }
    }
}
