//! The keys of an S3 bucket. They are read for each request, so they can change while the node runs.
//!
//! Invariant: no error shows any part of the file.

use rusty_s3::Credentials;
use std::io::Read;

const MOST_BYTES: u64 = 1 << 20;
const KEYS: [&str; 3] = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];

pub fn load(path: Option<&str>) -> Result<Credentials, String> {
    let Some(path) = path else {
        return Credentials::from_env().ok_or_else(|| {
            "the cold tier has no keys; give --cold-credentials, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for each node".to_owned()
        });
    };
    let read = || {
        if !std::fs::metadata(path)?.is_file() {
            return Err(std::io::Error::other("it is not a file"));
        }
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
    };
    let bytes = read().map_err(|cause| format!("{path} cannot be read: {cause}"))?;
    parse(&bytes).map_err(|flaw| format!("{path} {flaw}"))
}

/// The profile `default` of a file as the AWS tools write it, or else its only profile.
fn parse(bytes: &[u8]) -> Result<Credentials, String> {
    if bytes.len() as u64 > MOST_BYTES {
        return Err("is over the limit of 1 MiB".to_owned());
    }
    let text = String::from_utf8_lossy(bytes);
    let mut profiles = vec![("default", [None::<&str>; 3])];
    for line in text.trim_start_matches('\u{feff}').split(['\n', '\r']).map(str::trim) {
        if let Some((name, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            profiles.push((name.trim(), [None; 3]));
        } else if let Some((key, value)) = line.split_once('=')
            && let Some(at) = KEYS.iter().position(|known| known.eq_ignore_ascii_case(key.trim()))
            && let Some((_, values)) = profiles.last_mut()
        {
            values[at] = value.split_whitespace().next().map(|value| value.trim_matches(['"', '\'']));
        }
    }
    profiles.retain(|(_, values)| values.iter().any(Option::is_some));
    let only = profiles.first().filter(|_| profiles.len() == 1);
    match profiles.iter().rfind(|(name, _)| *name == "default").or(only) {
        Some((_, [Some(key), Some(secret), Some(token)])) => {
            Ok(Credentials::new_with_token(*key, *secret, *token))
        }
        Some((_, [Some(key), Some(secret), None])) => Ok(Credentials::new(*key, *secret)),
        None if profiles.len() > 1 => Err("has several profiles, and none is [default]".to_owned()),
        _ => Err(format!("needs the lines `{} = KEY` and `{} = SECRET`, in UTF-8", KEYS[0], KEYS[1])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn keys(text: &str) -> Result<(String, String), String> {
        parse(text.as_bytes()).map(|found| (found.key().to_owned(), found.secret().to_owned()))
    }

    #[test]
    fn the_default_profile_is_taken_or_else_the_only_one() {
        let lines =
            "aws_access_key_id = K\r\n# aws_access_key_id = old\r\nAWS_SECRET_ACCESS_KEY=\"s/+=\" # new\r\n";
        let other = "[other]\naws_access_key_id = X\naws_secret_access_key = Y\n";
        for text in [
            lines.to_owned(),
            format!("\u{feff}[work]\n{lines}"),
            format!("{other}[default]\n{lines}{other}"),
        ] {
            assert_eq!(keys(&text), Ok(("K".to_owned(), "s/+=".to_owned())), "{text}");
        }
        assert!(keys(&format!("{other}[work]\n{lines}")).unwrap_err().contains("several profiles"));
        assert!(keys("aws_access_key_id = K").unwrap_err().contains("aws_secret_access_key"));
        assert!(keys(&(lines.to_owned() + &" ".repeat(1 << 20))).unwrap_err().contains("limit"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn other_lines_change_nothing_and_no_error_shows_a_key(noise in prop::collection::vec(any::<u8>(), 0..200)) {
            let secret = [b"aws_secret_access_key = hush\n", &noise[..]].concat();
            prop_assert!(parse(&secret).is_err_and(|error| !error.contains("hush")));
            let whole = parse(&[b"aws_access_key_id = K\n", &secret[..]].concat());
            prop_assert!(whole.is_ok_and(|found| found.secret() == "hush"));
        }
    }
}
