//! `varve share user`.

use super::route;
use crate::args;
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use varve_admin::wire::{self, SmbUser};
use varve_node::SmbUserInfo;

#[derive(clap::Subcommand)]
#[command(
    after_help = "Examples:\n  varve share user add home alice --uid 1000\n  varve share user list home"
)]
pub enum Command {
    /// Admit a user over SMB. One that another share of the tenant has keeps its password and numbers
    #[command(after_help = "\
Examples:
  varve share user add home alice
  varve share user add home bob --uid 1001 --gid 100 --password-stdin")]
    Add {
        #[command(flatten)]
        user: Login,
        /// The user that its files belong to [default: that of the share's top directory]
        #[arg(long)]
        uid: Option<u32>,
        /// The group that its files belong to [default: that of the share's top directory]
        #[arg(long)]
        gid: Option<u32>,
    },
    /// Change a user's password, on all the shares that have the user
    #[command(after_help = "Examples:\n  varve share user password home alice")]
    Password(Login),
    /// List a share's users
    #[command(after_help = "Examples:\n  varve share user list home")]
    List {
        #[arg(value_parser = args::name)]
        share: String,
    },
    /// Shut a user out of a share; its files stay
    #[command(after_help = "Examples:\n  varve share user remove home alice")]
    Remove {
        #[arg(value_parser = args::name)]
        share: String,
        #[arg(value_parser = args::name)]
        name: String,
    },
}

#[derive(clap::Args)]
pub struct Login {
    #[arg(value_parser = args::name)]
    share: String,
    /// Up to 32 letters, digits, `.`, `_` and `-`. Case is ignored
    #[arg(value_parser = args::name)]
    name: String,
    /// Read the password from standard input, instead of generating one
    #[arg(long)]
    password_stdin: bool,
}

impl Login {
    /// Without the line's end, and the byte-order mark that some editors add.
    fn password(&self) -> Result<Option<String>> {
        self.password_stdin.then(|| args::secret::read_password(std::io::stdin())).transpose()
    }
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Add { user, uid, gid } => {
                let new = wire::NewSmbUser { password: user.password()?, name: user.name, uid, gid };
                let added: SmbUser = client.post(&(route(&user.share) + "/users"), &new).await?;
                let mut lines = introduce("Added the user", &added);
                if new.password.is_none() && added.password.is_none() {
                    lines.push("It keeps the password that it has on the tenant's other shares.".to_owned());
                }
                output.show(&added, lines)
            }
            Command::Password(user) => {
                let route = format!("{}/users/{}/password", route(&user.share), segment(&user.name));
                let changed: SmbUser =
                    client.put(&route, &wire::Password { password: user.password()? }).await?;
                output.show(&changed, introduce("Changed the password of", &changed))
            }
            Command::List { share } => {
                let list: wire::SmbUsers = client.get(&(route(&share) + "/users")).await?;
                let row =
                    |user: &SmbUserInfo| [user.name.clone(), user.uid.to_string(), user.gid.to_string()];
                output.show(&list, output::headed_table(["USER", "UID", "GID"], list.users.iter().map(row)))
            }
            Command::Remove { share, name } => {
                let deleted: wire::Deleted =
                    client.delete(&format!("{}/users/{}", route(&share), segment(&name))).await?;
                output.show(&deleted, [format!("Removed the user {name} from share {share}.")])
            }
        }
    }
}

pub fn introduce(news: &str, SmbUser { info, password }: &SmbUser) -> Vec<String> {
    let mut lines = vec![format!("{news} {}, with uid {} and gid {}.", info.name, info.uid, info.gid)];
    lines.extend(password.iter().map(|password| format!("Its password is shown only now: {password}")));
    lines
}
