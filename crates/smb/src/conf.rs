//! The text of Samba's files. No I/O.
//!
//! Invariant: the only text of users in them is names of letters, digits, `.`, `_` and `-`, which mean
//! nothing to Samba's parser or its `%` substitutions.
//!
//! Samba knows a user by an account such as `_7`, which stands for one name, password, uid and gid. A
//! session keeps its account, so it gets nothing of what a later user of that name is given. Samba's
//! `valid users` compares uids, which users may share. So a share's path also leads through the account's
//! own directory.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use varve_node::SmbUser;

/// What Samba is to serve.
#[derive(Clone, Default, PartialEq)]
pub struct Plan {
    pub accounts: BTreeMap<String, SmbUser>,
    pub shares: BTreeMap<String, Served>,
}

#[derive(Clone, PartialEq)]
pub struct Served {
    pub read_only: bool,
    pub accounts: BTreeSet<String>,
}

const GLOBAL: &str = "\
server role = standalone server
netbios name = VARVE
server string = Varve
server min protocol = SMB3_00
server signing = mandatory
server multi channel support = no
max smbd processes = 1000
disable netbios = yes
multicast dns register = no
host msdfs = no
load printers = no
printing = bsd
printcap name = /dev/null
disable spoolss = yes
usershare max shares = 0
registry shares = no
# Without RPC nobody can list shares or manage accounts, not even a user whose uid is 0.
rpc start on demand helpers = no
ntlm auth = ntlmv2-only
map to guest = never
restrict anonymous = 2
guest account = nobody
enable core files = no
log level = 0
debug prefix timestamp = yes
# Samba does not hear of other protocols' changes, so its clients may cache nothing.
oplocks = no
level2 oplocks = no
smb2 leases = no
durable handles = no
posix locking = yes
strict locking = yes
strict sync = yes
ea support = yes
store dos attributes = yes
map archive = no
create mask = 0664
directory mask = 0775
wide links = no
";

const SHARE: &str = "\
vfs objects = shadow_copy2
shadow:snapdir = .snapshot-times
shadow:fixinodes = yes
shadow:sort = desc
";

pub fn is_plain(name: &str) -> bool {
    varve_node::check_name("name", name).is_ok()
}

impl Plan {
    /// Each file's name and text, in an order in which Samba may see them.
    pub fn files(&self, root: &str, address: SocketAddr) -> [(&'static str, String); 6] {
        assert!(
            self.shares
                .keys()
                .chain(self.accounts.values().map(|user| &user.name))
                .all(|name| is_plain(name))
        );
        let mut passwd = "root:x:0:0::/:/bin/false\nnobody:x:65534:65534::/:/bin/false\n".to_owned();
        let (mut hashes, mut map, mut gids) = (String::new(), String::new(), BTreeSet::from([0, 65534]));
        for (account, SmbUser { name, hash, uid, gid }) in &self.accounts {
            let hash: String = hash.iter().map(|byte| format!("{byte:02X}")).collect();
            passwd += &format!("{account}:x:{uid}:{gid}::/:/bin/false\n");
            hashes += &format!("{account}:0:{}:{hash}:[UX         ]:LCT-00000001:\n", "X".repeat(32));
            map += &format!("!{account} = {name}\n");
            gids.insert(*gid);
        }
        [
            ("hosts", "127.0.0.1 varve\n".to_owned()),
            ("group", gids.iter().map(|gid| format!("group{gid}:x:{gid}:\n")).collect()),
            ("passwd", passwd),
            ("private/smbpasswd", hashes),
            ("private/names", map),
            ("smb.conf", self.smb_conf(root, address)),
        ]
    }

    fn smb_conf(&self, root: &str, address: SocketAddr) -> String {
        let interfaces = match address.ip() {
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => "bind interfaces only = no".to_owned(),
            // With a mask, Samba also takes an address that no interface lists, such as 127.0.0.11. It
            // reads a network's own address as all the interfaces in it, and with /0 only 0.0.0.0 is one.
            ip => format!("bind interfaces only = yes\ninterfaces = {ip}/0"),
        };
        let mut text = format!(
            "# Varve writes this file, and replaces it. To Samba, {root} is the directory that it lies in.
[global]
smb ports = {}
{interfaces}
private dir = {root}/private
binddns dir = {root}/private
lock directory = {root}/lock
state directory = {root}/state
cache directory = {root}/cache
pid directory = {root}/run
ncalrpc dir = {root}/sockets
winbindd socket directory = {root}/sockets/winbindd
usershare path = {root}/empty
log file = {root}/logs/smbd.log
passdb backend = smbpasswd:{root}/private/smbpasswd
username map = {root}/private/names
{GLOBAL}",
            address.port()
        );
        // An empty `valid users` would admit everyone.
        for (name, share) in self.shares.iter().filter(|(_, share)| !share.accounts.is_empty()) {
            let accounts = Vec::from_iter(share.accounts.iter().map(String::as_str)).join(" ");
            let read_only = if share.read_only { "yes" } else { "no" };
            text += &format!(
                "\n[{name}]\npath = {root}/users/%u/{name}\nvalid users = {accounts}\nread only = {read_only}\n{SHARE}"
            );
        }
        text
    }

    /// Each account with each of its shares.
    pub fn links(&self) -> BTreeSet<(String, String)> {
        let of_share = |(name, share): (&String, &Served)| {
            Vec::from_iter(share.accounts.iter().map(|account| (account.clone(), name.clone())))
        };
        self.shares.iter().flat_map(of_share).collect()
    }

    /// The shares whose connections were made on terms that no longer hold.
    pub fn outdated_by<'a>(&'a self, new: &Plan) -> Vec<&'a str> {
        let holds = |name: &str, old: &Served| {
            new.shares
                .get(name)
                .is_some_and(|new| new.read_only == old.read_only && new.accounts.is_superset(&old.accounts))
        };
        self.shares.iter().filter(|(name, old)| !holds(name, old)).map(|(name, _)| name.as_str()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(read_only: bool, accounts: &[&str]) -> Plan {
        let accounts = accounts.iter().map(|account| account.to_string()).collect();
        Plan { shares: [("home".to_owned(), Served { read_only, accounts })].into(), ..Plan::default() }
    }

    #[test]
    fn only_a_new_user_leaves_connections_alone() {
        let old = plan(false, &["_1"]);
        assert!(old.outdated_by(&plan(false, &["_1", "_2"])).is_empty());
        for new in [plan(true, &["_1"]), plan(false, &["_2"]), Plan::default()] {
            assert_eq!(old.outdated_by(&new), ["home"]);
        }
    }

    #[test]
    fn a_share_without_users_is_not_served() {
        let text = |accounts| plan(false, accounts).smb_conf("/mnt", "127.0.0.1:445".parse().unwrap());
        assert!(text(&["_1"]).contains("[home]") && !text(&[]).contains("[home]"));
    }
}
