//! The fixed newstyle handshake of one connection.
//!
//! Invariants:
//! - Nothing about an export is told to a client that [`Exports::find`] refuses, or that has yet to
//!   start TLS where that is required.
//! - No byte is read ahead. So nothing sent in the clear can pass for part of the TLS session, and
//!   no request is lost between the phases.

use std::io;
use std::net::IpAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::export::{Export, Exports, Failure, FailureKind};
use crate::options::{self, Answer, MAX_OPTION_BYTES, Refusal, Wish};
use crate::request::Terms;
use crate::socket::Stream;
use crate::tls::Security;

/// An option that is too long, but no longer than this, is skipped. A longer one ends the connection.
const MAX_SKIPPED_BYTES: u32 = 1 << 20;
const TLS_REQUIRED: &str = "this server requires TLS; use an nbds:// address";

/// A connection during its handshake. It can move to another core between calls.
pub(crate) struct Handshake {
    pub stream: Stream,
    peer: IpAddr,
    tls_required: bool,
    fixed_newstyle: bool,
    no_zeroes: bool,
    structured: bool,
    /// The export for which `base:allocation` is selected.
    allocation_for: Option<String>,
}

/// The export that a client wants to use, which is yet to be accepted or refused.
pub(crate) struct Choice<K> {
    pub name: String,
    pub export: Export<K>,
    option: u32,
    wants_name: bool,
}

/// What follows from one option.
enum Step<K> {
    Send(Vec<u8>),
    StartTls,
    Choose(Choice<K>),
    Abort,
}

impl Handshake {
    pub async fn greet(mut stream: Stream, peer: IpAddr, tls_required: bool) -> io::Result<Self> {
        stream.write_all(options::GREETING).await?;
        let flags = stream.read_u32().await?;
        if flags & !(options::CLIENT_FIXED_NEWSTYLE | options::CLIENT_NO_ZEROES) != 0 {
            return Err(io::Error::other(format!("it is no NBD client: its flags are {flags:#x}")));
        }
        Ok(Self {
            stream,
            peer,
            tls_required,
            fixed_newstyle: flags & options::CLIENT_FIXED_NEWSTYLE != 0,
            no_zeroes: flags & options::CLIENT_NO_ZEROES != 0,
            structured: false,
            allocation_for: None,
        })
    }

    /// Answers options until the client chooses an export that it may use, or says goodbye.
    pub async fn negotiate<E: Exports>(
        &mut self,
        exports: &E,
        security: Option<&Security>,
    ) -> io::Result<Option<Choice<E::Key>>> {
        loop {
            let Some((option, data)) = self.receive_option().await? else { continue };
            let can_start_tls = security.is_some() && self.fixed_newstyle;
            match self.decide(exports, can_start_tls, option, &data).await {
                Ok(Step::Send(bytes)) => self.send(&bytes).await?,
                Ok(Step::StartTls) => {
                    self.send(&Answer::to(option).ack()).await?;
                    self.stream.start_tls(&security.expect("TLS was offered").acceptor).await?;
                    // Anyone on the way could have forged what was agreed in the clear.
                    self.structured = false;
                    self.allocation_for = None;
                }
                Ok(Step::Choose(choice)) => return Ok(Some(choice)),
                Ok(Step::Abort) => {
                    // The client need not wait for this.
                    let _ = self.send(&Answer::to(option).ack()).await;
                    let _ = self.stream.shutdown().await;
                    return Ok(None);
                }
                Err((refusal, message)) => self.refuse_option(option, refusal, &message).await?,
            }
        }
    }

    /// Ends the handshake: the client may now send requests.
    pub async fn accept<K>(&mut self, choice: &Choice<K>) -> io::Result<Terms> {
        let terms = self.terms(choice);
        let reply = if choice.option == options::OPT_EXPORT_NAME {
            let padding = if self.no_zeroes { &[][..] } else { &[0; 124] };
            [&terms.size_bytes.to_be_bytes()[..], &terms.transmission_flags().to_be_bytes(), padding].concat()
        } else {
            self.describe(choice)
        };
        self.send(&reply).await?;
        Ok(terms)
    }

    /// Turns a choice down. Unless this fails, the client may negotiate on.
    pub async fn refuse<K>(&mut self, choice: &Choice<K>, failure: Failure) -> io::Result<()> {
        let (refusal, message) = refusal_for(failure);
        self.refuse_option(choice.option, refusal, &message).await
    }

    /// `None` if the option was too long, and has been answered.
    async fn receive_option(&mut self) -> io::Result<Option<(u32, Vec<u8>)>> {
        if self.stream.read_u64().await? != options::OPTION_MAGIC {
            return Err(io::Error::other("it sent something that is not an NBD option"));
        }
        let (option, length) = (self.stream.read_u32().await?, self.stream.read_u32().await?);
        if option == options::OPT_SET_META_CONTEXT {
            // The old selection goes even if the new one fails.
            self.allocation_for = None;
        }
        if length <= MAX_OPTION_BYTES {
            let mut data = vec![0; length as usize];
            self.stream.read_exact(&mut data).await?;
            return Ok(Some((option, data)));
        }
        let message = format!("an option of {length} bytes is over the limit of {MAX_OPTION_BYTES}");
        if length > MAX_SKIPPED_BYTES {
            self.refuse_option(option, Refusal::TooBig, &message).await?;
            return Err(io::Error::other(message));
        }
        tokio::io::copy(&mut (&mut self.stream).take(length.into()), &mut tokio::io::sink()).await?;
        self.refuse_option(option, Refusal::TooBig, &message).await?;
        Ok(None)
    }

    async fn decide<E: Exports>(
        &mut self,
        exports: &E,
        can_start_tls: bool,
        option: u32,
        data: &[u8],
    ) -> Result<Step<E::Key>, (Refusal, String)> {
        let refused = |refusal, message: &str| Err((refusal, message.to_owned()));
        let wish = options::parse(option, data).map_err(|message| (Refusal::Invalid, message.to_owned()))?;
        let mut answer = Answer::to(option);
        match wish {
            Wish::Abort => return Ok(Step::Abort),
            Wish::StartTls if self.stream.is_tls() => return refused(Refusal::Invalid, "TLS is on already"),
            Wish::StartTls if can_start_tls => return Ok(Step::StartTls),
            Wish::StartTls => return refused(Refusal::Policy, "TLS is not on offer; use an nbd:// address"),
            _ if self.tls_required && !self.stream.is_tls() => {
                return refused(Refusal::TlsRequired, TLS_REQUIRED);
            }
            Wish::Unknown => return refused(Refusal::Unsupported, "this option is not supported"),
            Wish::StructuredReply => self.structured = true,
            Wish::List => {
                for name in exports.list(self.peer).await.map_err(refusal_for)? {
                    answer.server(&name);
                }
            }
            Wish::MetaContext { set: true, .. } if !self.structured => {
                return refused(Refusal::Invalid, "a context needs structured replies; ask for those first");
            }
            Wish::MetaContext { name, set, allocation } => {
                self.find(exports, name).await?;
                if allocation {
                    answer.allocation_context(if set { options::ALLOCATION_CONTEXT_ID } else { 0 });
                }
                if allocation && set {
                    self.allocation_for = Some(name.to_owned());
                }
            }
            Wish::ExportName(name) => {
                let export = self.find(exports, name).await?;
                return Ok(Step::Choose(Choice { name: name.to_owned(), export, option, wants_name: false }));
            }
            Wish::Info { name, go, wants_name } => {
                let export = self.find(exports, name).await?;
                let choice = Choice { name: name.to_owned(), export, option, wants_name };
                return Ok(if go { Step::Choose(choice) } else { Step::Send(self.describe(&choice)) });
            }
        }
        Ok(Step::Send(answer.ack()))
    }

    async fn find<E: Exports>(&self, exports: &E, name: &str) -> Result<Export<E::Key>, (Refusal, String)> {
        if name.is_empty() {
            let message = "there is no default export; name a volume, as in nbd://HOST/NAME";
            return Err((Refusal::Unknown, message.to_owned()));
        }
        exports.find(name, self.peer).await.map_err(refusal_for)
    }

    fn terms<K>(&self, choice: &Choice<K>) -> Terms {
        Terms {
            size_bytes: choice.export.size_bytes,
            read_only: choice.export.read_only,
            structured: self.structured,
            allocation: self.allocation_for.as_ref() == Some(&choice.name),
        }
    }

    fn describe<K>(&self, choice: &Choice<K>) -> Vec<u8> {
        let terms = self.terms(choice);
        let mut answer = Answer::to(choice.option);
        answer.export(
            terms.size_bytes,
            terms.transmission_flags(),
            choice.wants_name.then_some(&choice.name),
        );
        answer.ack()
    }

    async fn refuse_option(&mut self, option: u32, refusal: Refusal, message: &str) -> io::Result<()> {
        if option == options::OPT_EXPORT_NAME {
            // This option has no error reply: all that a server can do is hang up.
            return Err(io::Error::other(message));
        }
        self.send(&Answer::to(option).refuse(refusal, message)).await
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }
}

fn refusal_for(failure: Failure) -> (Refusal, String) {
    (if failure.kind == FailureKind::Denied { Refusal::Policy } else { Refusal::Unknown }, failure.message)
}
