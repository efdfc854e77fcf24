//! What buckets and objects may be called.

use varve_io::{Result, fail};

pub const MAX_NAME_BYTES: usize = 1024;

/// S3's rules, which let the name be part of a host name.
pub fn check_s3_name(name: &str) -> Result<()> {
    let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    let is_label = |label: &str| {
        label.starts_with(is_plain)
            && label.ends_with(is_plain)
            && label.chars().all(|c| is_plain(c) || c == '-')
    };
    let is_address = name.split('.').count() == 4 && name.chars().all(|c| c.is_ascii_digit() || c == '.');
    if !(3..=63).contains(&name.len()) || !name.split('.').all(is_label) || is_address {
        fail!(
            Invalid,
            "a bucket's name has 3 to 63 lower-case letters, digits, dots and dashes, is not an IP address, \
             and has a letter or a digit at each end and beside each dot"
        );
    }
    Ok(())
}

pub fn check_object_name(name: &str) -> Result<()> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains('\0') {
        fail!(Invalid, "an object's name has 1 to {MAX_NAME_BYTES} bytes, none of them zero");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bucket_names_fit_in_a_host_name() {
        for good in ["abc", "a-b.c9", "1.2.3", &"x".repeat(63)] {
            assert_eq!(check_s3_name(good), Ok(()));
        }
        for bad in ["ab", "Abc", "a_b", "a..b", "a-.b", "-ab", "ab.", "10.0.0.1", "é-é", &"x".repeat(64)] {
            assert!(check_s3_name(bad).is_err(), "{bad}");
        }
    }
}
