//! Text requests, which ask for the targets that an initiator may use.

use crate::pdu::{CONTINUES, FINAL, Header, NO_TAG, TRANSFER_TAG};
use crate::session::{INVALID_FIELD, Session};
use crate::text::{self, MOST_TEXT_BYTES};
use std::io;

/// Either side's text may take several PDUs.
#[derive(Default)]
pub struct Exchange {
    question: Vec<u8>,
    answer: Vec<u8>,
}

impl Exchange {
    pub async fn take(&mut self, session: &Session, header: &Header, data: &[u8]) -> io::Result<()> {
        if header.word(TRANSFER_TAG) == NO_TAG {
            *self = Self::default();
        }
        let malformed = || session.condemn(header, INVALID_FIELD, "a text request is malformed or too long");
        if self.question.len() + data.len() > MOST_TEXT_BYTES || !self.answer.is_empty() && !data.is_empty() {
            return Err(malformed());
        }
        self.question.extend(data);
        if !header.has(CONTINUES) {
            for (key, value) in text::parse(&std::mem::take(&mut self.question)).ok_or_else(malformed)? {
                match key.as_str() {
                    "SendTargets" => self.list(session, &value).await?,
                    _ => text::put(&mut self.answer, &key, "Reject"),
                }
            }
        }
        let rest = self.answer.split_off(self.answer.len().min(session.terms.segment_bytes as usize));
        let flags = if rest.is_empty() { header.0[1] & FINAL } else { CONTINUES };
        let response = header.response(flags).with(TRANSFER_TAG, if flags == FINAL { NO_TAG } else { 1 });
        session.respond(response, &std::mem::replace(&mut self.answer, rest));
        Ok(())
    }

    async fn list(&mut self, session: &Session, wanted: &str) -> io::Result<()> {
        let (visitor, portals) = (&session.visitor, session.visitor.offered());
        let volumes = match &session.disk {
            Some(disk) => vec![disk.unit.profile().name.clone()],
            None => {
                let found = visitor
                    .discover(&session.client)
                    .await
                    .map_err(|error| io::Error::other(error.message))?;
                found.into_iter().map(|profile| profile.name).collect()
            }
        };
        for name in volumes.iter().map(|volume| visitor.target_name(volume)) {
            if ["All", ""].contains(&wanted) || wanted.eq_ignore_ascii_case(&name) {
                text::put(&mut self.answer, "TargetName", name);
                for portal in &portals {
                    text::put(
                        &mut self.answer,
                        "TargetAddress",
                        format_args!("{},{}", portal.address, portal.id),
                    );
                }
            }
        }
        Ok(())
    }
}
