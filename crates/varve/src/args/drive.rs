//! `PATH[,size=4G][,class=ssd|hdd][,protected][,wipe][,sparse]`.

use super::{Parsed, path, size};
use varve_node::{DriveClass, DriveSpec};

pub const SYNTAX: &str = "PATH[,size=4G][,class=ssd|hdd][,protected][,wipe][,sparse]";

/// A comma in the path is written twice, as for QEMU. Anything else after a comma must be a known
/// option: a misspelt one would otherwise name a new file, and create it.
pub fn parse(text: &str) -> Parsed<DriveSpec> {
    let (file, options) = split_path(text);
    if file.is_empty() {
        return Err(format!("the path is missing; write {SYNTAX}"));
    }
    let mut spec =
        DriveSpec { path: path(&file)?, size_bytes: None, class: None, wipe: false, sparse: false };
    for option in options.into_iter().flat_map(|options| options.split(',')) {
        let lower = option.trim().to_ascii_lowercase();
        let (key, value) = lower.split_once('=').map_or((&*lower, None), |(k, v)| (k.trim(), Some(v.trim())));
        let was_protected = spec.class == Some(DriveClass::Protected);
        let repeated = match (key, value) {
            ("size", Some(value)) => spec.size_bytes.replace(size::parse(value)?).is_some(),
            ("class", Some("ssd")) => spec.class.replace(DriveClass::Ssd).is_some(),
            ("class", Some("hdd")) => spec.class.replace(DriveClass::Hdd).is_some(),
            ("protected", None) | ("class", Some("protected")) => {
                spec.class.replace(DriveClass::Protected).is_some()
            }
            ("wipe", None) => std::mem::replace(&mut spec.wipe, true),
            ("sparse", None) => std::mem::replace(&mut spec.sparse, true),
            _ => {
                return Err(format!(
                    "{option:?} is not a drive option; write {SYNTAX}, and `,,` for a comma in PATH"
                ));
            }
        };
        if repeated && (lower.contains("protected") || (was_protected && key == "class")) {
            return Err("`protected` is a class of its own, and a drive has only one".to_owned());
        }
        if repeated {
            return Err(format!("`{key}` is given twice"));
        }
    }
    Ok(spec)
}

fn split_path(text: &str) -> (String, Option<&str>) {
    let (mut file, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once(',') {
        file.push_str(before);
        let Some(after) = after.strip_prefix(',') else { return (file, Some(after)) };
        file.push(',');
        rest = after;
    }
    (file + rest, None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::path::Path;

    #[test]
    fn options_follow_the_path() {
        let spec = parse("/Srv/My Disk,size=1.5 GB, Class=HDD,wipe,sparse").unwrap();
        assert_eq!(spec.path, Path::new("/Srv/My Disk"));
        assert_eq!((spec.size_bytes, spec.wipe, spec.sparse), (Some(3 << 29), true, true));
        assert!(matches!(spec.class, Some(DriveClass::Hdd)));
    }

    #[test]
    fn a_doubled_comma_belongs_to_the_path() {
        let spec = parse("/a,,wipe").unwrap();
        assert_eq!((spec.path.as_path(), spec.wipe), (Path::new("/a,wipe"), false));
        let spec = parse("/a,,,wipe").unwrap();
        assert_eq!((spec.path.as_path(), spec.wipe), (Path::new("/a,"), true));
    }

    #[test]
    fn a_relative_path_becomes_absolute() {
        assert_eq!(parse("d.img").unwrap().path, std::env::current_dir().unwrap().join("d.img"));
    }

    #[test]
    fn unknown_and_repeated_options_are_refused() {
        let options =
            ["", "sise=4G", "size", "size=", "size=1,5G", "class=tape", "wipe=no", "size=1G,size=2G"];
        for option in options {
            assert!(parse(&format!("/a,{option}")).is_err(), "{option:?}");
        }
        assert!(parse("").is_err() && parse(",wipe").is_err());
    }
}
