//! The admin credential.

use subtle::ConstantTimeEq;

const MIN_CHARACTERS: usize = 32;
const MAX_CHARACTERS: usize = 512;

/// A bearer token. It has no `Debug` or `Display`, so that it cannot slip into a log.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    /// 256 random bits, in hexadecimal.
    pub fn generate() -> std::io::Result<Token> {
        let mut bytes = [0u8; 32];
        getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
        Ok(Token(bytes.iter().map(|byte| format!("{byte:02x}")).collect()))
    }

    /// Refuses text short enough to guess: an emptied token file must not open the API to all.
    pub fn parse(text: &str) -> Option<Token> {
        let text = text.trim();
        let fits = (MIN_CHARACTERS..=MAX_CHARACTERS).contains(&text.len());
        (fits && text.bytes().all(|byte| byte.is_ascii_graphic())).then(|| Token(text.to_owned()))
    }

    pub fn secret(&self) -> &str {
        &self.0
    }

    /// Checks an `Authorization` header, in a time that does not depend on where it differs.
    pub(crate) fn authorizes(&self, header: &str) -> bool {
        bearer(header).is_some_and(|offered| offered.as_bytes().ct_eq(self.0.as_bytes()).into())
    }
}

/// The token in an `Authorization` header.
pub(crate) fn bearer(header: &str) -> Option<&str> {
    header
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| token.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_token_authorizes() {
        let token = Token::generate().unwrap();
        let secret = token.secret();
        assert!(token.authorizes(&format!("Bearer {secret}")));
        assert!(token.authorizes(&format!("bearer  {secret}")));

        let other = Token::generate().unwrap();
        for offered in ["", &secret[..63], &format!("{secret}0"), other.secret()] {
            assert!(!token.authorizes(&format!("Bearer {offered}")));
        }
        assert!(!token.authorizes(secret));
        assert!(!token.authorizes(&format!("Basic {secret}")));
    }

    #[test]
    fn weak_or_unsendable_tokens_are_refused() {
        let good = "x".repeat(32);
        assert_eq!(Token::parse(&format!("{good}\r\n")).unwrap().secret(), good);
        for text in ["", "\n", "secret", &format!("{good}\n{good}"), &"é".repeat(32), &"x".repeat(513)] {
            assert!(Token::parse(text).is_none(), "{text:?}");
        }
    }
}
