//! A pod sees its image as it would under runc, and cannot change it.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tiffin_e2e::{PATIENCE, Pod, Spec, check_each, node, scenario, scenario_alone, within};
use tiffin_image::Image;

use super::published::{Published, lab_image, layer};

/// The capability is `cap_net_bind_service=ep`.
const LOWER: &str = r#"
mkdir -p tree/opaque/deep tree/merged tree/gone/deep tree/to-file; cd tree
touch opaque/old opaque/deep/old merged/kept merged/deleted gone/deep/old to-file/old to-directory empty
seq 5000 >linked; ln linked merged/link; ln -s linked symlink; ln -s /nowhere dangling
for size in 1 4095 4096 4097 1048577; do head -c $size /dev/urandom >size-$size; done
echo a >'ünï cödé'; echo b >$(printf %0255d 0); mkfifo fifo; mknod null c 1 3
echo c >owned; chown 70000:70001 owned; chmod 644 owned
mkdir -m 1777 sticky; mkdir -m 2775 setgid
cp /usr/bin/id setuid; chmod 4755 setuid
cp /usr/bin/grep capable
python3 -c '
import os, struct
os.setxattr("capable", "security.capability", struct.pack("<5I", 0x2000001, 1 << 10, 0, 0, 0))
for path in "linked", "sticky", "empty":
    os.setxattr(path, "user.note", b"same")
os.setxattr("size-4095", "user.long", b"x" * 3000)'
touch -d @1000000000.123456789 linked; touch -d @0 empty; touch -d @4000000000 owned; touch -hd @7 symlink"#;

const UPPER: &str = "
mkdir -p tree/opaque tree/merged tree/to-directory; cd tree
touch opaque/.wh..wh..opq opaque/new merged/.wh.deleted merged/new .wh.gone to-file to-directory/new";

fn describe(pod: &Pod) -> Result<Value> {
    let description = pod.exec("main", &["python3", "-Sc", include_str!("describe.py")], "")?.success()?;
    Ok(serde_json::from_str(&description)?)
}

#[test]
fn v1_an_images_files_are_as_under_runc() -> Result<()> {
    scenario("layers", |namespace| {
        let image = lab_image("python")?.layer(layer(LOWER)?).layer(layer(UPPER)?).set("User", "1000");
        let image = Published::new(namespace, "tree", &image)?;
        let pods = namespace.start_each_way(image.idle("tree"))?;

        let expected = describe(&pods[0])?;
        assert_eq!(expected["linked"]["links"], json!([2, ["/tree/linked", "/tree/merged/link"]]));
        assert_eq!(expected["linked"]["mtime"], 1_000_000_000_123_456_789_u64);
        assert_eq!(expected["linked"]["xattrs"], json!({"user.note": "73616d65"}));
        assert_eq!(expected["merged"]["entries"], json!(["kept", "link", "new"]));
        assert_eq!(expected["opaque"]["entries"], json!(["new"]));
        assert_eq!(expected["gone"], Value::Null);
        check_each(&pods[1..], |pod| {
            let found = describe(pod)?;
            for (path, facts) in expected.as_object().context("no files")? {
                assert_eq!(&found[path], facts, "{path}");
            }
            assert_eq!(found, expected);
            Ok(())
        })?;
        check_each(&pods, |pod| {
            let powers = pod.sh("id -u; /tree/setuid -u; /tree/capable CapEff /proc/self/status")?;
            assert_eq!(powers, "1000\n0\nCapEff:\t0000000000000400");
            Ok(())
        })
    })
}

#[test]
#[ignore = "long"]
fn v1_an_image_with_a_huge_file_and_100_000_others_starts() -> Result<()> {
    // On both sides of 2 GiB, and at the end of 2.3 GiB.
    let marks = "0 2147483638 2147483648 2469606185";
    let files = format!(
        "for at in {marks}; do printf %010d $at | dd of=huge seek=$at oflag=seek_bytes conv=notrunc; done
        for folder in $(seq 100); do mkdir -p many/$folder; seq 1000 | split -l1 -da3 - many/$folder/; done"
    );
    let check = format!(
        "stat -c %s /huge; set -- /many/*/*; echo $#; cat /many/1/000 /many/100/999
        for at in {marks}; do dd if=/huge skip=$at bs=10 count=1 iflag=skip_bytes status=none; echo; done"
    );
    scenario_alone("huge", |namespace| {
        let image = Published::new(namespace, "huge", &lab_image("busybox")?.layer(layer(&files)?))?;
        let spec = image.idle("huge");
        let (control, source) = (namespace.submit(spec.control())?, namespace.submit(spec)?);
        within(12 * PATIENCE, "the pull and the conversion", || source.sh("true"))?;
        let pods = [source.fork("clone")?, source, control.ready()?];
        check_each(&pods, |pod| {
            let expected = "2469606195\n100000\n1\n1000\n0000000000\n2147483638\n2147483648\n2469606185";
            assert_eq!(pod.sh(&check)?, expected);
            Ok(())
        })
    })
}

#[test]
fn v5_root_in_the_guest_cannot_write_to_the_image_device() -> Result<()> {
    scenario("image-device", |namespace| {
        // The device starts with the top layer, which no other test has.
        let image = Published::new(namespace, "own", &lab_image("busybox")?.layer(layer("echo intact >own")?))?;
        let pod = namespace.start(image.idle("root").with_main("securityContext", json!({"privileged": true})))?;
        let layers = format!("find /proc/{}/fd -lname '*/layer.erofs'", pod.monitor_pid()?);
        let survey = || node::sh(&format!("{layers} -printf '%M ' -exec cksum {{}} ';'"));
        let before = survey()?;
        assert_eq!(Vec::from_iter(before.lines().map(|line| &line[..4])), ["lr-x"; 2], "{before}");

        let attempt = pod.sh("mknod /dev/images b $(tr : ' ' </sys/block/vdb/dev)
            dd if=/dev/images bs=4096 count=4 status=none | grep -c intact
            blockdev --setrw /dev/images
            dd if=/dev/zero of=/dev/images bs=4096 count=1 conv=fsync 2>/dev/null || echo refused")?;
        assert_eq!(attempt, "1\nrefused");
        assert_eq!(survey()?, before);
        Ok(())
    })
}

#[test]
fn an_image_can_be_a_read_only_volume() -> Result<()> {
    scenario("image-volume", |namespace| {
        let lower = layer("mkdir data; echo weights >data/model; touch data/draft")?;
        let upper = layer("mkdir data; touch data/.wh.draft; ln -s model data/latest")?;
        let image = Published::new(namespace, "data", &Image::scratch().layer(lower).layer(upper))?;
        let spec = Spec::idle("reader")
            .with("volumes", json!([{"name": "image", "image": {"reference": image.reference}}]))
            .with_main("volumeMounts", json!([{"name": "image", "mountPath": "/image"}]));
        namespace.check_each_way(spec, |pod| {
            let seen = pod.sh("cd /image/data; ls; cat latest; ! touch new 2>&1")?;
            assert_eq!(seen, "latest\nmodel\nweights\ntouch: new: Read-only file system");
            Ok(())
        })
    })
}
