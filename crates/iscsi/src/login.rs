//! The login phase.
//!
//! Invariant: no session begins, and so none is replaced, until its initiator has proved what the export asks.

use crate::chap::Challenge;
use crate::pdu::{CONTINUES, FINAL, Header, LOGIN, RESPONSE, SEQUENCE, TAG};
use crate::session::{self, QUEUE_DEPTH, Start};
use crate::terms::{MOST_SEGMENT_BYTES, Terms};
use crate::text::{self, Keys, MOST_TEXT_BYTES};
use std::io;
use varve_client::Client;
use varve_fabric::{Link, Unit, Visitor, breach, in_time};
use varve_io::{Error, ErrorKind};
use varve_scsi::Disk;
use varve_volume::{Credential, Export, Identity, MOST_NAME_BYTES, Profile, Protocol, Target};

/// A PDU's data during a login, in either direction.
const MOST_LOGIN_BYTES: usize = 8192;
const SECURITY: u8 = 0;
const OPERATIONAL: u8 = 1;
const FULL_FEATURE: u8 = 3;

/// A status class and detail, and what the log says.
struct Refusal(u16, String);

fn refuse<T>(status: u16, why: &str) -> Result<T, Refusal> {
    Err(Refusal(status, why.to_owned()))
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.kind {
            ErrorKind::NotFound | ErrorKind::Invalid => 0x0203,
            ErrorKind::ReadOnly => 0x0202,
            _ => 0x0301,
        };
        Self(status, error.message)
    }
}

#[derive(Default)]
struct Login {
    visitor: Option<Visitor>,
    /// `None` in a session for discovery.
    volume: Option<(Profile, Target)>,
    /// Those whose secrets are taken. Discovery needs none, but takes any that opens a target.
    exports: Vec<Export>,
    challenge: Option<Challenge>,
    has_chosen_chap: bool,
    proved: Option<Credential>,
    stage: u8,
    has_declared: bool,
    terms: Terms,
    text: Vec<u8>,
    status_number: u32,
}

pub async fn welcome(client: Client, mut link: Link) -> io::Result<()> {
    let mut login = Login::default();
    let (request, answer) = in_time(login.negotiate(&client, &mut link)).await?;
    let core = login.volume.as_ref().map_or(0, |(_, target)| target.core);
    let (fabric, report, parked) = (link.fabric().clone(), link.reporter(), link.park()?);
    let attend = async move |client| login.attend(client, parked.resume()?, request, answer).await;
    fabric.cores.spawn(core, async move |client| report(attend(client).await));
    Ok(())
}

impl Login {
    fn response(&mut self, request: &Header, flags: u8) -> Header {
        let next = request.word(SEQUENCE);
        self.status_number += 1;
        let response = Header::new(LOGIN + RESPONSE, flags, request.word(TAG)).with_lun_of(request);
        response
            .with(SEQUENCE, self.status_number - 1)
            .with(28, next)
            .with(32, next.wrapping_add(QUEUE_DEPTH - 1))
    }

    async fn reject(
        &mut self,
        link: &mut Link,
        request: &Header,
        Refusal(status, why): Refusal,
    ) -> io::Error {
        link.send_last(&self.response(request, 0).with(36, u32::from(status) << 16).plain(&[])).await;
        breach(why)
    }

    /// Returns the last request, and the answer that it has yet to get.
    async fn negotiate(&mut self, client: &Client, link: &mut Link) -> io::Result<(Header, Vec<u8>)> {
        loop {
            let request = Header(link.inbox.start().await?);
            let (length, mut answer) = (request.data_bytes() as usize, vec![]);
            let outcome = if request.opcode() != LOGIN {
                refuse(0x020b, "it did not log in")
            } else if request.extra_bytes() > 0
                || length > MOST_LOGIN_BYTES
                || self.text.len() + length > MOST_TEXT_BYTES
            {
                refuse(0x0200, "its login is too long")
            } else {
                Terms::default().read_data(&mut link.inbox, &request, &mut self.text).await?;
                self.step(client, link, &request, &mut answer).await
            };
            match outcome {
                Err(refusal) => return Err(self.reject(link, &request, refusal).await),
                Ok(_) if self.stage == FULL_FEATURE => return Ok((request, answer)),
                Ok(flags) => link.send(&self.response(&request, flags).plain(&answer)).await?,
            }
        }
    }

    /// Returns the flags of the response.
    async fn step(
        &mut self,
        client: &Client,
        link: &Link,
        request: &Header,
        answer: &mut Vec<u8>,
    ) -> Result<u8, Refusal> {
        let (stage, next) = (request.0[1] >> 2 & 3, request.0[1] & 3);
        if request.0[3] > 0 {
            return refuse(0x0205, "it speaks a later version");
        } else if request.word(12) as u16 != 0 {
            return refuse(0x020a, "it tried to add a connection to a session");
        }
        let is_in_order = stage <= OPERATIONAL && (stage == self.stage || self.visitor.is_none());
        if !is_in_order || request.has(FINAL) && (next <= stage || next == 2 || request.has(CONTINUES)) {
            return refuse(0x0200, "its login's stages are out of order");
        } else if request.has(CONTINUES) {
            return Ok(stage << 2);
        }
        let Some(keys) = text::parse(&std::mem::take(&mut self.text)) else {
            return refuse(0x0200, "its login's text is malformed");
        };
        if self.visitor.is_none() {
            self.identify(client, link, &keys, answer).await?;
        }
        self.stage = stage;
        let is_midway = stage == SECURITY && self.authenticate(&keys, answer)?;
        let moves_on = request.has(FINAL) && !is_midway;
        if (stage != SECURITY || moves_on) && self.needs_chap() && self.proved.is_none() {
            return refuse(0x0201, "its target needs CHAP");
        }
        for (key, value) in keys.iter().filter(|(key, _)| *key != "AuthMethod" && !key.starts_with("CHAP_")) {
            self.terms.negotiate(key, value).into_iter().for_each(|value| text::put(answer, key, value));
        }
        if stage == OPERATIONAL && !std::mem::replace(&mut self.has_declared, true) {
            text::put(answer, "MaxRecvDataSegmentLength", MOST_SEGMENT_BYTES);
        }
        if answer.len() > MOST_LOGIN_BYTES {
            return refuse(0x0200, "its login has too many keys");
        }
        self.stage = if moves_on { next } else { stage };
        Ok(if moves_on { request.0[1] & 0x8f } else { stage << 2 })
    }

    async fn identify(
        &mut self,
        client: &Client,
        link: &Link,
        keys: &Keys,
        answer: &mut Vec<u8>,
    ) -> Result<(), Refusal> {
        let is_name =
            |name: &&String| (1..=MOST_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
        let Some(initiator) = keys.get("InitiatorName").filter(is_name) else {
            return refuse(0x0207, "it gave no proper name");
        };
        let visitor = Visitor::new(link, initiator.to_lowercase());
        let export = |profile: &Profile| profile.settings.export(Protocol::Iscsi).cloned();
        match (
            keys.get("SessionType").map_or("Normal", String::as_str),
            keys.get("TargetName").filter(is_name),
        ) {
            ("Discovery", _) => {
                self.exports = visitor.discover(client).await?.iter().filter_map(export).collect()
            }
            ("Normal", Some(target)) => {
                let found = visitor.find(client, target).await?;
                (self.exports, self.volume) = (Vec::from_iter(export(&found.0)), Some(found));
                text::put(answer, "TargetPortalGroupTag", visitor.offered()[0].id);
            }
            ("Normal", None) => return refuse(0x0207, "it named no target"),
            _ => return refuse(0x0209, "it asked for an unknown kind of session"),
        }
        self.visitor = Some(visitor);
        Ok(())
    }

    fn has_chap(&self) -> bool {
        self.exports.iter().any(|export| export.chap.is_some())
    }

    fn needs_chap(&self) -> bool {
        self.has_chosen_chap || self.volume.is_some() && self.has_chap()
    }

    /// Says whether more must follow.
    fn authenticate(&mut self, keys: &Keys, answer: &mut Vec<u8>) -> Result<bool, Refusal> {
        if let Some(methods) = keys.get("AuthMethod") {
            let offers = |method| methods.split(',').any(|offered| offered == method);
            self.has_chosen_chap |= offers("CHAP") && self.has_chap();
            if !self.has_chosen_chap && (self.needs_chap() || !offers("None")) {
                return refuse(0x0201, "it and its target differ on whether to use CHAP");
            }
            text::put(answer, "AuthMethod", if self.has_chosen_chap { "CHAP" } else { "None" });
        }
        if let Some(challenge) = self.challenge.take() {
            let is_met =
                |export: &&Export| export.chap.as_ref().is_some_and(|chap| challenge.is_met(keys, chap));
            let Some(export) = self.exports.iter().find(is_met) else {
                return refuse(0x0201, "its CHAP user or secret is wrong");
            };
            if challenge.answer(keys, export.mutual_chap.as_ref(), answer).is_none() {
                return refuse(
                    0x0201,
                    "it asks for mutual CHAP, which its target lacks, or its challenge is bad",
                );
            }
            self.proved = export.chap.clone();
        } else if let Some(algorithms) =
            keys.get("CHAP_A").filter(|_| self.has_chosen_chap && self.proved.is_none())
        {
            self.challenge = Challenge::new(algorithms, answer);
            if self.challenge.is_none() {
                return refuse(0x0201, "its CHAP uses neither MD5 nor SHA-256");
            }
        }
        Ok(self.has_chosen_chap && self.proved.is_none())
    }

    async fn attend(
        mut self,
        client: Client,
        mut link: Link,
        request: Header,
        answer: Vec<u8>,
    ) -> io::Result<()> {
        let visitor = self.visitor.take().expect("the first step has set it");
        let attach = async {
            if !link.admit(self.volume.as_ref().map(|(profile, _)| profile.identity)) {
                return refuse(0x0302, "this node has its limit of connections");
            }
            let Some(found) = self.volume.take() else { return Ok(None) };
            let name = format!("{},i,{}", visitor.initiator, text::hex(&request.0[8..14]));
            let identity = Identity { name, path: visitor.local.to_string() };
            let unit = Unit::attach(&client, visitor.clone(), found, identity).await?;
            Ok(Some(Disk::new(unit, self.proved.take())))
        };
        let disk = match attach.await {
            Ok(disk) => disk,
            Err(refusal) => return Err(self.reject(&mut link, &request, refusal).await),
        };
        let handle = varve_io::entropy() as u16 | 1;
        let response =
            self.response(&request, request.0[1] & 0x8f).with(12, request.word(12) | u32::from(handle));
        link.send(&response.plain(&answer)).await?;
        let (status_number, command_number) = (self.status_number, request.word(SEQUENCE));
        session::serve(
            link,
            Start { client, visitor, disk, terms: self.terms, status_number, command_number },
        )
        .await
    }
}
