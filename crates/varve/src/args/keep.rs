//! The flags that say which snapshots or backups are kept.

use varve_admin::words::list;
use varve_node::Retention;

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "What to keep")]
pub struct KeepFlags {
    /// The newest so many
    #[arg(long, value_name = "N")]
    last: Option<u32>,
    /// The first of each of the last so many hours that have one
    #[arg(long, value_name = "N")]
    hourly: Option<u32>,
    /// The same for days, in UTC
    #[arg(long, value_name = "N")]
    daily: Option<u32>,
    /// The same for weeks, which begin on Mondays
    #[arg(long, value_name = "N")]
    weekly: Option<u32>,
}

impl KeepFlags {
    /// `None` if no flag asks for any.
    pub fn retention(self) -> Option<Retention> {
        let [last, hourly, daily, weekly] =
            [self.last, self.hourly, self.daily, self.weekly].map(Option::unwrap_or_default);
        Some(Retention { last, hourly, daily, weekly }).filter(|keep| keep.total() > 0)
    }
}

/// `24 hourly and 7 daily`.
pub fn describe(Retention { last, hourly, daily, weekly }: Retention) -> String {
    let counts = [(last, "newest"), (hourly, "hourly"), (daily, "daily"), (weekly, "weekly")];
    list(counts.into_iter().filter(|(count, _)| *count > 0).map(|(count, word)| format!("{count} {word}")))
}
