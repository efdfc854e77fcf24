//! `varve import s3://BUCKET NAME`. It writes through the node's S3 port, with a key of its own.

use super::pass;
use crate::args;
use crate::client::{Client, segment};
use crate::commands::bucket::PORT_IS_OFF;
use crate::directory::Directory;
use crate::error::{Context, Error, Result};
use crate::output::{self, Output};
use crate::process::StopSignals;
use std::path::PathBuf;
use std::process::ExitCode;
use varve_admin::wire;
use varve_migrate::bucket::{self, Address, Keys, Server};
use varve_node::Kind;

/// With the bucket's name, that of the key. So a pass revokes the key of one that was killed.
const KEY_PREFIX: &str = "varve-import.";

#[derive(clap::Args)]
#[group(id = "bucket")]
#[command(next_help_heading = "From a bucket")]
pub struct Flags {
    /// The server that has s3://BUCKET [default: $AWS_ENDPOINT_URL_S3, or $AWS_ENDPOINT_URL]
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// Its region [default: $AWS_REGION, $AWS_DEFAULT_REGION, or us-east-1]
    #[arg(long)]
    region: Option<String>,
    /// Its keys, in the format of ~/.aws/credentials [default: $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY]
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    credentials: Option<PathBuf>,
    /// This cluster's S3 port, if the node's own address will not do, as with a certificate for a name
    #[arg(long, value_name = "URL")]
    own_endpoint: Option<String>,
}

fn variable(names: [&str; 2]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|text| !text.is_empty()))
}

impl Flags {
    pub fn check_unused(&self) -> Result<()> {
        match (&self.endpoint, &self.region, &self.credentials, &self.own_endpoint) {
            (None, None, None, None) => Ok(()),
            _ => Err(Error::usage(
                "--endpoint, --region, --credentials and --own-endpoint are for a source such as s3://BUCKET",
            )),
        }
    }

    fn source(&self, url: &str) -> Result<(Address, Keys)> {
        if self.endpoint.is_some() && !url.to_ascii_lowercase().starts_with("s3:") {
            return Err(Error::usage("the URL names its server already; leave out --endpoint"));
        }
        let endpoint =
            self.endpoint.clone().or_else(|| variable(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]));
        let address = Address::parse(url, endpoint.as_deref())?;
        let region = self.region.clone().or_else(|| variable(["AWS_REGION", "AWS_DEFAULT_REGION"]));
        let file = self.credentials.as_ref().and_then(|path| path.to_str());
        Ok((address, Keys::load(file, region.unwrap_or("us-east-1".to_owned()))?))
    }
}

pub(super) async fn run(
    (url, name): (&str, &str),
    flags: super::Flags,
    own: Flags,
    directory: &Directory,
    output: Output,
) -> Result<ExitCode> {
    let (address, keys) = own.source(url)?;
    let mut client = Client::connect(directory).await?;
    if address.bucket == name {
        let known: wire::Keys = client.get("/keys").await?;
        if known.keys.iter().any(|key| key.info.access_key == keys.access) {
            return Err(Error::invalid(format!(
                "those keys are this cluster's, so the source is the bucket {name} itself"
            )));
        }
    }
    let source = Server::new(address, keys);
    let source =
        tokio::task::spawn_blocking(|| source.check().map(|()| source)).await.context("cannot start")??;

    let new =
        wire::NewBucket { name: name.to_owned(), pool: flags.pool.clone(), tenant: flags.tenant.clone() };
    let found = pass::find_or_create(&mut client, (Kind::Bucket, name), &flags, &new).await?;
    let mut signals = StopSignals::catch().context("cannot catch signals")?;
    let keys_route = format!("/tenants/{}/keys", segment(&found.info.tenant));
    let key_route = format!("{keys_route}/{KEY_PREFIX}{}", segment(name));
    match client.delete::<wire::Deleted>(&key_route).await {
        Err(error) if error.code != "not_found" => return Err(error),
        _ => {}
    }
    // A key that is narrowed to the bucket could not set its tags.
    let new = wire::NewKey { name: format!("{KEY_PREFIX}{name}"), buckets: None, read_only: None };
    let key: wire::Key = client.post(&keys_route, &new).await?;
    let access = key.info.access_key.clone();

    let work = async {
        let endpoint = own.own_endpoint.or(key.s3_endpoint).ok_or(Error::unavailable(PORT_IS_OFF))?;
        let secret = key.secret_key.unwrap_or_default();
        let keys = Keys { access: key.info.access_key, secret, token: None, region: key.s3_region };
        let copy = Server::new(Address::parse(&format!("s3://{name}"), Some(&endpoint))?, keys);
        pass::follow(&flags, move |pass| Ok(bucket::import(&source, &copy, &pass)?)).await
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        () = signals.next() => Err(Error::unavailable("stopped; the next pass goes on from here")),
    };
    if let Err(error) = revoke(directory, &key_route, &access).await {
        output::note(&format!("the key {KEY_PREFIX}{name} could not be revoked: {}", error.message));
    }
    pass::conclude(outcome?, (Kind::Bucket, name), &flags, output)
}

/// The first connection may have closed meanwhile, and a later pass may have taken the name.
async fn revoke(directory: &Directory, route: &str, access: &str) -> Result<()> {
    let mut client = Client::connect(directory).await?;
    match client.get::<wire::Key>(route).await {
        Ok(key) if key.info.access_key == access => client.delete::<wire::Deleted>(route).await.map(drop),
        Err(error) if error.code != "not_found" => Err(error),
        _ => Ok(()),
    }
}
