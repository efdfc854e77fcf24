//! `varve volume export`, `unexport` and `reservations`.

use super::dataset::{self, or_none};
use crate::args;
use crate::client::Client;
use crate::error::{Error, Result};
use crate::output::{self, Output};
use std::path::PathBuf;
use varve_admin::wire::{self, VolumeExport};
use varve_node::Kind;
use varve_volume::{Credential, ExportChange, Protocol};

#[derive(clap::Args)]
#[group(id = "protocol", multiple = false)]
pub struct Over {
    /// Over iSCSI
    #[arg(long)]
    iscsi: bool,
    /// Over NVMe/TCP
    #[arg(long)]
    nvme: bool,
}

impl Over {
    fn route(&self, name: &str) -> String {
        let protocol = if self.iscsi {
            "/iscsi"
        } else if self.nvme {
            "/nvme"
        } else {
            ""
        };
        format!("{}/exports{protocol}", dataset::route(Kind::Volume, name))
    }
}

#[derive(clap::Args)]
pub struct Export {
    #[arg(value_parser = args::name)]
    name: String,
    #[command(flatten)]
    over: Over,
    /// The size of a sector. It cannot change while the volume is exported [default: 512]
    #[arg(long, value_name = "512|4096", requires = "protocol", value_parser = sector_bytes)]
    sector_size: Option<u32>,
    /// Admit this IQN or host NQN, and from then on no name that is not listed
    #[arg(long = "initiator", visible_alias = "host", value_name = "NAME", requires = "protocol")]
    initiators: Vec<String>,
    /// Take a name off that list, which ends its sessions
    #[arg(long, visible_alias = "remove-host", value_name = "NAME", requires = "protocol")]
    remove_initiator: Vec<String>,
    /// Admit any name again, from the networks that `varve volume allow` lists
    #[arg(long, requires = "protocol", conflicts_with = "initiators")]
    any_initiator: bool,
    /// Make initiators log in by CHAP as this user
    #[arg(long, value_name = "USER", requires_all = ["iscsi", "chap_secret_file"])]
    chap_user: Option<String>,
    /// A file with the user's secret, of 12 to 255 bytes
    #[arg(long, value_name = "FILE", requires = "chap_user")]
    chap_secret_file: Option<PathBuf>,
    /// Prove the target to initiators that ask, as this user
    #[arg(long, value_name = "USER", requires_all = ["iscsi", "mutual_chap_secret_file"])]
    mutual_chap_user: Option<String>,
    /// A file with the target's secret
    #[arg(long, value_name = "FILE", requires = "mutual_chap_user")]
    mutual_chap_secret_file: Option<PathBuf>,
    /// Stop using CHAP
    #[arg(long, requires = "iscsi")]
    no_chap: bool,
}

fn sector_bytes(text: &str) -> std::result::Result<u32, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "512" => Ok(512),
        "4096" | "4k" | "4kib" => Ok(4096),
        _ => Err("a sector has 512 or 4096 bytes".to_owned()),
    }
}

fn credential(user: Option<String>, file: Option<PathBuf>) -> Result<Option<Credential>> {
    let Some((user, file)) = user.zip(file) else { return Ok(None) };
    let unreadable = |error| Error::invalid(format!("cannot read {}: {error}", file.display()));
    let secret = args::secret::read("the CHAP secret", std::fs::File::open(&file).map_err(unreadable)?)?;
    Ok(Some(Credential { user, secret: secret.trim().to_owned() }))
}

fn how_to_log_in(export: &VolumeExport) -> Vec<String> {
    let VolumeExport { volume, protocol, target, .. } = export;
    let initiators = if export.any_initiator { "any".to_owned() } else { or_none(&export.initiators) };
    let portals: Vec<_> =
        export.portals.iter().chain(&export.floating_portals).map(ToString::to_string).collect();
    let mut fields = vec![
        ("Target", target.clone()),
        ("Portals", or_none(&portals)),
        ("Sector", format!("{} bytes", export.sector_bytes)),
        ("Networks", format!("{} (see `varve volume allow {volume}`)", or_none(&export.allow))),
        ("Initiators", initiators),
    ];
    fields.extend(export.chap_user.clone().map(|user| ("CHAP", user)));
    fields.extend(export.mutual_chap_user.clone().map(|user| ("Mutual CHAP", user)));
    fields.extend(export.url.clone().map(|url| ("URL", url)));
    let mut lines = vec![format!("Volume {volume} is exported over {protocol}.")];
    lines.extend(output::fields(fields));
    let Some(portal) = export.floating_portals.first().or(export.portals.first()) else { return lines };
    lines.push("To attach it on Linux:".to_owned());
    if *protocol == Protocol::Nvme {
        let connect = |at: &std::net::SocketAddr| {
            format!("  nvme connect -t tcp -a {} -s {} -n {target}", at.ip(), at.port())
        };
        lines.extend(export.portals.iter().take(4).map(connect));
        return lines;
    }
    lines.push(format!("  iscsiadm -m discovery -t sendtargets -p {portal}"));
    let set = |key: &str, value: &str| {
        format!("  iscsiadm -m node -T {target} -o update -n node.session.auth.{key} -v {value}")
    };
    lines.extend(export.chap_user.as_ref().map(|_| set("authmethod", "CHAP")));
    for (user, suffix) in [(&export.chap_user, ""), (&export.mutual_chap_user, "_in")] {
        if let Some(user) = user {
            let quoted = format!("'{}'", user.replace('\'', r"'\''"));
            lines.extend([
                set(&format!("username{suffix}"), &quoted),
                set(&format!("password{suffix}"), "SECRET"),
            ]);
        }
    }
    lines.push(format!("  iscsiadm -m node -T {target} --login"));
    lines
}

impl Export {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let (name, route) = (&self.name, self.over.route(&self.name));
        if !self.over.iscsi && !self.over.nvme {
            let list: wire::VolumeExports = client.get(&route).await?;
            let none = list
                .exports
                .is_empty()
                .then(|| format!("Volume {name} is not exported; add --iscsi or --nvme."));
            return output.show(&list, list.exports.iter().flat_map(how_to_log_in).chain(none));
        }
        let change = ExportChange {
            sector_bytes: self.sector_size,
            add_initiators: self.initiators,
            remove_initiators: self.remove_initiator,
            any_initiator: self.any_initiator.then_some(true),
            chap: credential(self.chap_user, self.chap_secret_file)?,
            mutual_chap: credential(self.mutual_chap_user, self.mutual_chap_secret_file)?,
            no_chap: self.no_chap,
        };
        let export: VolumeExport = client.patch(&route, &change).await?;
        output.show(&export, how_to_log_in(&export))
    }
}

pub async fn unexport(mut client: Client, output: Output, name: &str, over: Over) -> Result<()> {
    let left: wire::VolumeExports = client.delete(&over.route(name)).await?;
    let protocol = if over.iscsi { Protocol::Iscsi } else { Protocol::Nvme };
    output.show(&left, [format!("Volume {name} is no longer exported over {protocol}.")])
}

pub async fn reservations(mut client: Client, output: Output, name: &str, clear: bool) -> Result<()> {
    let route = dataset::route(Kind::Volume, name) + "/reservations";
    let state: wire::Reservations =
        if clear { client.delete(&route).await } else { client.get(&route).await }?;
    let mut lines = vec![match (&state.mode, &state.reserved_by) {
        (Some(mode), _) => format!("Volume {name} has a persistent reservation: {mode}."),
        (_, Some(initiator)) => format!("Volume {name} is reserved by {initiator}, until its session ends."),
        _ => format!("Volume {name} is not reserved."),
    }];
    if !state.registrants.is_empty() {
        let row = |found: &wire::Registrant| {
            [found.key.clone(), if found.holds { "yes" } else { "no" }.to_owned(), found.initiator.clone()]
        };
        lines.extend(output::headed_table(["KEY", "HOLDS", "INITIATOR"], state.registrants.iter().map(row)));
    }
    output.show(&state, lines)
}
