//! Makes a bucket equal to the current objects of one on another S3 server. It speaks S3 to both.

mod address;
mod listing;
mod object;
mod server;
mod sign;
mod transfer;
mod xml;

pub use address::Address;
pub use server::Server;
pub use sign::Keys;

use crate::pass::{Pass, Report, Setback, Side, Trouble, lock};
use listing::{Listing, Pair, next_pair};
use server::Refusal;
use std::sync::{Mutex, OnceLock};
use varve_io::{Error, ErrorKind, Result, error};

/// Each holds up to two pieces of an object.
const WORKERS: usize = 16;
/// The bucket's tag that says which source it is filled from.
const SOURCE_TAG: &str = "varve-import-source";
const MOST_TAG_CHARACTERS: usize = 256;

impl Keys {
    /// From a file in the format of `~/.aws/credentials`, or else from the environment. They are
    /// looked for nowhere else.
    pub fn load(file: Option<&str>, region: String) -> Result<Self> {
        let found = varve_outside::load_credentials(file).map_err(|flaw| match file {
            Some(_) => error!(Invalid, "{flaw}"),
            None => error!(
                Invalid,
                "the source needs keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give --credentials FILE"
            ),
        })?;
        let token = found.token().filter(|token| !token.is_empty()).map(str::to_owned);
        Ok(Self { access: found.key().to_owned(), secret: found.secret().to_owned(), token, region })
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { status, message, .. }: Refusal) -> Self {
        match status {
            301 | 307 | 400..=404 => {
                error!(Invalid, "{message}; check the bucket's name and region, and the keys")
            }
            _ => error!(Unavailable, "{message}"),
        }
    }
}

impl Server {
    /// Fails unless the bucket can be listed.
    pub fn check(&self) -> Result<()> {
        Ok(Listing::new(self).peek().map(drop)?)
    }
}

struct Run<'a> {
    source: &'a Server,
    copy: &'a Server,
    pass: &'a Pass,
}

/// One pass. It blocks.
pub fn import(source: &Server, copy: &Server, pass: &Pass) -> Result<Report> {
    let (run, mut theirs, mut ours) = (Run { source, copy, pass }, Listing::new(source), Listing::new(copy));
    let name = format!("the bucket {}", copy.address.bucket);
    let own = Side { name, is_empty: ours.peek()?.is_none() };
    let other = Side { name: mark_of(&source.address), is_empty: theirs.peek()?.is_none() };
    let mut tags = copy.tags(None)?;
    let mark = tags.insert(SOURCE_TAG.to_owned(), other.name.clone());
    pass.admit(&other, &own, mark.as_deref())?;
    match mark == Some(other.name) {
        true => run.abort_uploads()?,
        false => copy.set_tags(None, &tags)?,
    }

    if theirs.has_nameless {
        let message = "its key is the prefix itself, so its copy would have none; import a shorter prefix";
        pass.find(Trouble::LeftOut, source.address.prefix.clone(), message);
    }

    let (listings, failure) = (Mutex::new((theirs, ours)), OnceLock::new());
    let next = || {
        let (theirs, ours) = &mut *lock(&listings);
        // The failure is set under the lock, or another worker would take a broken listing for a whole one.
        let pair = failure.get().is_none().then(|| next_pair(theirs, ours))?;
        pair.map_err(|refusal| failure.set(refusal.into())).ok()?
    };
    std::thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                std::iter::from_fn(next)
                    .try_for_each(|pair| run.settle(pair))
                    .map_err(|error| failure.set(error))
            });
        }
    });
    failure.into_inner().map_or_else(|| Ok(pass.report()), Err)
}

fn mark_of(source: &Address) -> String {
    let whole = source.to_string();
    if whole.chars().count() <= MOST_TAG_CHARACTERS {
        return whole;
    }
    let digest = sign::sha256(whole.as_bytes());
    format!("{} {digest}", whole.chars().take(MOST_TAG_CHARACTERS - 1 - digest.len()).collect::<String>())
}

impl Run<'_> {
    fn settle(&self, pair: Pair) -> Result<()> {
        let (outcome, key) = match pair {
            Pair::New(theirs) => (self.bring(&theirs, None), theirs.key),
            Pair::Both(theirs, ours) => (self.bring(&theirs, Some(&ours)), theirs.key),
            Pair::Gone(ours) => (self.remove(&ours.key), ours.key),
        };
        match outcome {
            Ok(()) => {}
            // One object that is never answered must not hold up all that follow it.
            Err(Setback::Fatal(error))
                if error.kind == ErrorKind::Unavailable
                    && self.source.check().and_then(|()| self.copy.check()).is_ok() =>
            {
                self.pass.find(Trouble::Failed, key, error)
            }
            Err(Setback::Fatal(error)) => return Err(error.about(key)),
            Err(Setback::Here(trouble, message)) => self.pass.find(trouble, key, message),
        }
        Ok(())
    }
}
