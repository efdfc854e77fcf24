//! What is printed about a share.

use crate::commands::dataset::{self, or_none};
use crate::output;
use crate::settings::{NFS_PORT, SMB_PORT};
use varve_admin::wire::{Share, SmbExported};
use varve_admin::words::{bytes, host};

const NFS_IS_OFF: &str = "NFS is off; to use it, restart the node with --nfs-port 2049.";

/// `news` of a new share, then how clients reach it.
pub fn introduce(news: String, share: &Share) -> Vec<String> {
    let name = &share.dataset.info.name;
    let mut lines = vec![news];
    match share.nfs.address.zip(share.dataset.uris.first()) {
        Some((address, uri)) => {
            let port =
                if address.port() == NFS_PORT { String::new() } else { format!(",port={}", address.port()) };
            lines.push(format!("Connect to {uri}, as with: mount -t nfs -o vers=4.1{port} {uri} DIRECTORY"));
            lines.push(format!(
                "Admit NFS clients beyond loopback with: varve share allow {name} --add NETWORK"
            ));
        }
        None => lines.push(NFS_IS_OFF.to_owned()),
    }
    lines.push(format!("Mount it by FUSE with: varve mount {name} DIRECTORY"));
    lines
}

pub fn introduce_smb(SmbExported { share, first_user }: &SmbExported) -> Vec<String> {
    let name = &share.dataset.info.name;
    let Some(smb) = &share.smb else {
        return vec![format!("Share {name} has just been withdrawn from SMB.")];
    };
    let mut lines = vec![format!("Share {name} is exported over SMB, {}.", access(smb.read_only))];
    lines.extend(first_user.iter().flat_map(|user| super::users::introduce("Made the user", user)));
    if let Some(address) = smb.address {
        let (host, user) = (host(address.ip()), share.users.first().map_or("USER", |user| &user.name));
        let port = if address.port() == SMB_PORT { String::new() } else { format!(" -p {}", address.port()) };
        lines
            .push(format!(r"Connect to \\{host}\{name}, as with: smbclient //{host}/{name}{port} -U {user}"));
    }
    lines.extend(smb.trouble.iter().map(|trouble| format!("This node has trouble with it: {trouble}")));
    lines
}

pub fn access(read_only: bool) -> &'static str {
    if read_only { "read-only" } else { "read-write" }
}

pub fn limit(share: &Share) -> String {
    share.limit_bytes.map_or("none".to_owned(), bytes)
}

pub fn exports(Share { dataset, nfs, smb, users, .. }: &Share) -> Vec<(&'static str, String)> {
    let place = match nfs.address.zip(dataset.uris.first()) {
        Some((address, uri)) => format!("{uri} on port {}", address.port()),
        None => "off on this node".to_owned(),
    };
    let squash = if nfs.root_squash { "root squashed" } else { "root not squashed" };
    let mut fields = vec![
        ("NFS", format!("{place}, {}, {squash}", access(nfs.read_only))),
        ("NFS allows", or_none(&dataset.info.allow)),
    ];
    match smb {
        Some(smb) => {
            let place = smb.address.map_or("off on this node".to_owned(), |address| {
                format!("//{}/{} on port {}", host(address.ip()), dataset.info.name, address.port())
            });
            fields.push(("SMB", format!("{place}, {}", access(smb.read_only))));
            fields.extend(smb.trouble.clone().map(|trouble| ("SMB trouble", trouble)));
        }
        None => fields.push(("SMB", "not exported".to_owned())),
    }
    let names: Vec<_> = users.iter().map(|user| user.name.clone()).collect();
    fields.extend((smb.is_some() || !names.is_empty()).then(|| ("SMB users", or_none(&names))));
    fields
}

pub fn details(share: &Share) -> Vec<String> {
    let mut fields = dataset::fields(&share.dataset.info);
    if share.dataset.info.online {
        let keys: Vec<_> = share.keys.iter().map(|key| key.name.clone()).collect();
        fields.extend([
            ("Limit", limit(share)),
            ("Clients", share.holders.to_string()),
            ("Keys", or_none(&keys)),
        ]);
        fields.extend(share.joins.iter().map(|join| ("Joins", format!("{} at {}", join.share, join.path))));
        fields.extend(exports(share));
    }
    output::fields(fields)
}
