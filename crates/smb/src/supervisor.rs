//! Brings the mounts and `smbd` into line with the exports, again and again.
//!
//! Invariant: Samba is told of a share only while it is mounted, and its connections to a share end
//! when that mount does, or when a user loses a right to it.

use crate::conf::{Plan, Served, is_plain};
use crate::place::Place;
use crate::process::{Kept, POLL, Process};
use crate::samba::Samba;
use crate::{Config, State, Wish, port_is_off, reachable};
use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use tokio::sync::watch;
use tokio::time::timeout;
use varve_io::Result;
use varve_node::{Node, SmbExport, SmbExports};

pub const STARTING: &str = "it is being started";
const TICK: Duration = Duration::from_millis(500);
/// In case a node died between changing an export and saying so.
const SURVEY_PAUSE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(3);
const SURVEY_TIME: Duration = Duration::from_secs(20);
const START_TIME: Duration = Duration::from_secs(120);
const MESSAGE_TIME: Duration = Duration::from_secs(20);

pub async fn supervise(
    node: Node,
    config: Config,
    mut wishes: watch::Receiver<Wish>,
    state: watch::Sender<State>,
) {
    let (mut known, mut service) = (SmbExports::default(), None::<Service>);
    let (mut surveyed, mut next_survey, mut lacking) = ((0, 0), Instant::now(), None);
    loop {
        let wish = *wishes.borrow_and_update();
        if wish.stop {
            break;
        }
        let asked = (node.smb_revision(), wish.round);
        if asked.0 > 0 && (asked != surveyed || next_survey <= Instant::now()) {
            let found = tokio::select! {
                found = timeout(SURVEY_TIME, node.smb_exports()) => found.ok().and_then(Result::ok),
                _ = wishes.wait_for(|wish| wish.stop) => break,
            };
            let is_whole = found.as_ref().is_some_and(|found| found.offline.is_empty());
            next_survey = Instant::now() + if is_whole { SURVEY_PAUSE } else { RETRY_PAUSE };
            if let Some(found) = found {
                known = merged(known, found);
            }
            if service.is_none() && !known.exports.is_empty() {
                let why =
                    Service::new(&config).map(|new| service = Some(new)).err().map(|error| error.message);
                why.iter().filter(|_| why != lacking).for_each(|why| tracing::warn!("{why}"));
                lacking = why;
            }
            service.iter_mut().filter(|_| asked != surveyed).for_each(Service::hurry);
            surveyed = asked;
        }
        if let Some(service) = &mut service {
            service.step(&known.exports, &config).await;
        }
        let trouble = |name: &String| {
            let own = service.as_ref().map_or(lacking.clone(), |service| service.trouble(name));
            (name.clone(), known.troubles.get(name).cloned().or(own))
        };
        let is_starting = service.as_ref().is_some_and(Service::is_starting);
        state.send_modify(|state| {
            state.shares = known.exports.keys().chain(known.troubles.keys()).map(trouble).collect();
            state.round = if is_starting { state.round } else { wish.round };
        });
        if wishes.borrow().round == wish.round
            && let Ok(Err(_)) = timeout(if is_starting { POLL } else { TICK }, wishes.changed()).await
        {
            break;
        }
    }
    if let Some(mut service) = service {
        service.step(&BTreeMap::new(), &config).await;
    }
}

/// A share that is offline stays mounted, so that its clients wait out a takeover.
fn merged(old: SmbExports, mut new: SmbExports) -> SmbExports {
    new.exports.retain(|name, export| is_plain(name) && export.users.iter().all(|user| is_plain(&user.name)));
    for (name, export) in old.exports.into_iter().filter(|(name, _)| new.offline.contains(name)) {
        if new.exports.keys().all(|other| !other.eq_ignore_ascii_case(&name)) {
            new.exports.insert(name, export);
        }
    }
    new
}

struct Mount {
    /// As it was when it was mounted. A rollback changes its id.
    export: SmbExport,
    kept: Kept,
}

struct Service {
    samba: Samba,
    place: Place,
    address: SocketAddr,
    mounts: BTreeMap<String, Mount>,
    smbd: Kept,
    /// What Samba's files say, unless writing them failed.
    plan: Option<Plan>,
    last_account: u64,
}

impl Service {
    fn new(config: &Config) -> Result<Service> {
        let (address, samba) = (config.address.ok_or_else(port_is_off)?, Samba::find()?);
        let place = Place::enter(&config.dir, &samba.smbd)?;
        let (mounts, smbd) = Default::default();
        Ok(Service { samba, place, address, mounts, smbd, plan: None, last_account: 0 })
    }

    fn hurry(&mut self) {
        self.smbd.hurry();
        self.mounts.values_mut().for_each(|mount| mount.kept.hurry());
    }

    fn is_starting(&self) -> bool {
        self.smbd.is_starting() || self.mounts.values().any(|mount| mount.kept.is_starting())
    }

    fn trouble(&self, share: &str) -> Option<String> {
        let mount = self.mounts.get(share)?;
        let waiting = [&mount.kept, &self.smbd].into_iter().find(|kept| !kept.is_ready)?;
        Some(waiting.failure.clone().unwrap_or(STARTING.to_owned()))
    }

    async fn step(&mut self, exports: &BTreeMap<String, SmbExport>, config: &Config) {
        let is_outdated = |name: &String, mount: &mut Mount| {
            exports
                .get(name)
                .is_none_or(|export| (export.id, &export.key) != (mount.export.id, &mount.export.key))
        };
        let outdated: Vec<_> = self.mounts.extract_if(.., is_outdated).collect();
        for (name, Mount { kept, .. }) in &mut self.mounts {
            look_after(kept, &format!("the mount of {name}"), || self.place.is_mounted(name));
        }
        let listens = || TcpStream::connect_timeout(&reachable(self.address), TICK).is_ok();
        look_after(&mut self.smbd, "smbd", listens);

        if exports.is_empty()
            && let Some(smbd) = std::mem::take(&mut self.smbd).process
        {
            smbd.ask_to_stop();
            smbd.stopped().await;
        }
        // One that is starting may have read its files, and cannot be told of new ones yet.
        if (!self.smbd.is_starting() || !outdated.is_empty())
            && let Err(cause) = self.configure(exports).await
        {
            self.smbd.fail(format!("cannot configure Samba in {}: {cause}", config.dir.display()));
        }
        outdated.iter().flat_map(|(_, mount)| &mount.kept.process).for_each(Process::ask_to_stop);
        for (name, mount) in outdated {
            if let Some(process) = mount.kept.process {
                process.stopped().await;
            }
            self.place.remove_mount_point(&name);
        }

        for (name, export) in exports {
            let new = || Mount { export: export.clone(), kept: Kept::default() };
            let kept = &mut self.mounts.entry(name.clone()).or_insert_with(new).kept;
            // Samba must first have let go of the mount before this one.
            if kept.is_due() && self.plan.as_ref().is_none_or(|plan| !plan.shares.contains_key(name)) {
                match start_mount(&self.place, config, name, export) {
                    Ok(process) => kept.process = Some(process),
                    Err(cause) => kept.fail(format!("cannot mount {name}: {cause}")),
                }
            }
        }
        if self.smbd.is_due() && self.plan.as_ref().is_some_and(|plan| !plan.shares.is_empty()) {
            match self.start_smbd() {
                Ok(process) => self.smbd.process = Some(process),
                Err(why) => self.smbd.fail(why),
            }
        }
    }

    fn start_smbd(&self) -> std::result::Result<Process, String> {
        // Otherwise whatever has the port would pass for a working smbd.
        TcpListener::bind(self.address).map_err(|cause| {
            format!(
                "cannot listen on {}: {cause}; stop the other server, or choose another --smb-port",
                self.address
            )
        })?;
        Process::start(self.samba.smbd(&self.place), self.place.path("logs/smbd.log"))
            .map_err(|cause| format!("cannot run {}: {cause}", self.samba.smbd.display()))
    }

    fn next_plan(&mut self, exports: &BTreeMap<String, SmbExport>) -> Plan {
        let old = self.plan.iter().flat_map(|plan| &plan.accounts);
        let old: BTreeMap<_, _> = old.map(|(account, user)| (&user.name, (account, user))).collect();
        let (mut plan, mut by_name) = (Plan::default(), BTreeMap::new());
        for (name, export) in exports {
            let mut served = Served { read_only: export.read_only, accounts: Default::default() };
            for user in &export.users {
                let account = by_name.entry(&user.name).or_insert_with(|| match old.get(&user.name) {
                    Some((account, same)) if *same == user => (*account).clone(),
                    _ => {
                        self.last_account += 1;
                        format!("_{}", self.last_account)
                    }
                });
                // An offline share's users may be out of date.
                if plan.accounts.entry(account.clone()).or_insert_with(|| user.clone()) == user {
                    served.accounts.insert(account.clone());
                }
            }
            if self.mounts.get(name).is_some_and(|mount| mount.kept.is_ready) {
                plan.shares.insert(name.clone(), served);
            }
        }
        plan
    }

    async fn configure(&mut self, exports: &BTreeMap<String, SmbExport>) -> io::Result<()> {
        let new = self.next_plan(exports);
        if self.plan.as_ref() == Some(&new) {
            return Ok(());
        }
        let old = self.plan.take().unwrap_or_default();
        for (name, text) in new.files(self.place.root, self.address) {
            self.place.write(name, &text)?;
        }
        self.place.link(&new.links())?;
        if self.smbd.is_ready {
            self.tell_smbd(&["reload-config"]).await?;
            for share in old.outdated_by(&new) {
                self.tell_smbd(&["close-share", share]).await?;
            }
        } else {
            self.smbd.process = None;
        }
        self.plan = Some(new);
        Ok(())
    }

    async fn tell_smbd(&self, message: &[&str]) -> io::Result<()> {
        let process = Process::start(
            self.samba.tell_smbd(&self.place, message),
            self.place.path("logs/smbcontrol.log"),
        )?;
        match process.wait(MESSAGE_TIME).await {
            Some(0) => Ok(()),
            _ => Err(io::Error::other(format!(
                "smbcontrol {}",
                process.obituary().unwrap_or("hangs".to_owned())
            ))),
        }
    }
}

fn look_after(kept: &mut Kept, what: &str, works: impl FnOnce() -> bool) {
    let Some(process) = &mut kept.process else { return };
    process.trim_log();
    if let Some(obituary) = process.obituary() {
        kept.fail(format!("{what} {obituary}"));
    } else if !kept.is_ready && process.began.elapsed() > START_TIME {
        kept.fail(format!("{what} did not start in {} s", START_TIME.as_secs()));
    } else if !kept.is_ready && works() {
        kept.works();
    }
}

fn start_mount(place: &Place, config: &Config, name: &str, export: &SmbExport) -> io::Result<Process> {
    let token = (config.tokens)(name, &export.key).map_err(|error| io::Error::other(error.message))?;
    place.prepare_mount_point(name)?;
    // The link outlives an upgrade that has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("varve")
        .args(["mount", name])
        .arg(place.mount_point(name))
        .args(["--allow-other", "--no-cache"]);
    command.env("VARVE_SHARE_KEY", token);
    Process::start(command, place.path(&format!("logs/mount-{name}.log")))
}
