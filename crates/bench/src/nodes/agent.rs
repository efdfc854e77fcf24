//! The child process. It prints its [`Standing`] whenever that changes, and ends with its input.

use super::{Opening, Order, Site, Standing};
use crate::job::{Outcome, Run, Subject};
use crate::load::{Connect, Load, Target, bucket, nbd, share, sink};
use rusty_s3::Credentials;
use serde::de::DeserializeOwned;
use std::io::Write;
use std::sync::{Arc, mpsc};
use varve_io::{Result, error, fail};
use varve_link::Token;

fn parse<T: DeserializeOwned>(line: &str) -> Result<T> {
    serde_json::from_str(line)
        .map_err(|_| error!(Invalid, "this command is for nodes; see `varve bench --help`"))
}

fn tell(standing: &Standing) {
    let line = serde_json::to_string(standing).expect("it is plain data") + "\n";
    // If the node has gone, so has the input.
    let _ = std::io::stdout().write_all(line.as_bytes());
}

/// Blocks. When the node dies, it ends the process at once, also in the middle of a job.
pub fn serve(site: Site) -> Result<()> {
    let mut first = String::new();
    let _ = std::io::stdin().read_line(&mut first);
    let Opening { run, sink } = parse(&first)?;
    let (sender, lines) = mpsc::sync_channel(1);
    let listen = move || {
        let _ =
            std::io::stdin().lines().map_while(std::io::Result::ok).try_for_each(|line| sender.send(line));
        std::process::exit(0)
    };
    std::thread::Builder::new().spawn(listen).map_err(|cause| error!(Unavailable, "no thread: {cause}"))?;

    let mut standing = Standing { site: Some(site.clone()), ..Standing::default() };
    match sink.map(|address| sink::listen(address, run)).transpose() {
        Ok(bound) => standing.sink = bound,
        Err(error) => standing.trouble = Some(error.message),
    }
    tell(&standing);
    for line in lines {
        let order: Order = parse(&line)?;
        standing = Standing { step: order.step, operations: 0, outcome: None, trouble: None, ..standing };
        let mut progress = |operations| {
            if std::mem::replace(&mut standing.operations, operations) != operations {
                tell(&standing);
            }
            true
        };
        match obey(run, &site, &order, &mut progress) {
            Ok(outcome) => standing.outcome = Some(outcome),
            Err(error) => standing.trouble = Some(error.message),
        }
        tell(&standing);
    }
    Ok(())
}

fn obey(run: Run, site: &Site, order: &Order, progress: &mut dyn FnMut(u64) -> bool) -> Result<Outcome> {
    let given = Arc::new((site.clone(), order.clone()));
    let connect: Connect = Arc::new(move |client| {
        let given = given.clone();
        Box::pin(async move { connect(run, &given.0, &given.1, client).await })
    });
    let server_process = Some(std::os::unix::process::parent_id());
    Load { job: &order.job, seat: order.seat, connect, server_process }.run(progress)
}

async fn connect(run: Run, site: &Site, order: &Order, client: u32) -> Result<Box<dyn Target>> {
    let (job, seat) = (&order.job, order.seat.expect("only a node with a seat has clients"));
    let number = client % job.datasets * seat.of + seat.number;
    let (name, closed) =
        (run.dataset(number), |port| error!(Conflict, "its port for {port} is off, or requires TLS"));
    match &job.subject {
        Subject::Drive => fail!(Invalid, "a drive is measured by the command itself"),
        Subject::Network => {
            sink::connect(order.peer.ok_or_else(|| error!(Invalid, "no node listens"))?, run, job.item_bytes)
                .await
        }
        Subject::Volume => nbd::connect(site.nbd.ok_or_else(|| closed("NBD"))?, &name, job.item_bytes).await,
        Subject::Share { secrets } => {
            let token: Token = secrets.get(number as usize).map_or("", String::as_str).parse()?;
            let addresses = vec![site.mount.ok_or_else(|| closed("mounts"))?];
            share::connect(Token { share: name, addresses, ..token }, job).await
        }
        Subject::Bucket { access_key, secret_key } => {
            let gateway = (site.s3.ok_or_else(|| closed("S3"))?, site.s3_region.clone());
            bucket::connect(
                gateway,
                name,
                Credentials::new(access_key, secret_key),
                (job.item_bytes, job.depth),
            )
            .await
        }
    }
}
