//! A child process that ends with the thread that started it, and is started again after a pause.

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, kill_process_group, set_parent_process_death_signal,
    waitid,
};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub const POLL: Duration = Duration::from_millis(20);
const STOP_TIME: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MAX_LOG_BYTES: u64 = 8 << 20;
const LAST_WORDS_BYTES: u64 = 1024;

/// Dropping it kills the process and its children.
pub struct Process {
    child: Child,
    log: PathBuf,
    /// Where this run's part of the log starts.
    log_start_bytes: u64,
    pub began: Instant,
}

impl Process {
    pub fn start(mut command: Command, log: PathBuf) -> io::Result<Process> {
        trim(&log);
        let file = File::options().append(true).create(true).mode(0o600).open(&log)?;
        let log_start_bytes = file.metadata()?.len();
        // In a group of its own, so that Ctrl-C leaves the order of stopping to the node.
        command.current_dir("/").process_group(0).stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        let parent = getpid();
        let end_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: only code between fork and exec can ask for the signal. It makes two system calls,
        // and neither allocates nor takes a lock.
        unsafe { command.pre_exec(end_with_parent) };
        Ok(Process { child: command.spawn()?, log, log_start_bytes, began: Instant::now() })
    }

    /// Its exit code, or 128 and its signal. It is not reaped, so its group's number stays its own.
    pub fn ended(&self) -> Option<i32> {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.child)), peek).ok()??;
        Some(status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0)))
    }

    pub async fn wait(&self, patience: Duration) -> Option<i32> {
        let deadline = Instant::now() + patience;
        while self.ended().is_none() && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
        }
        self.ended()
    }

    /// How it ended, with the last line that it logged.
    pub fn obituary(&self) -> Option<String> {
        let how = match self.ended()? {
            code @ 129.. => format!("ended by signal {}", code - 128),
            code => format!("exited with {code}"),
        };
        let tail = || -> io::Result<Vec<u8>> {
            let (mut file, mut tail) = (File::open(&self.log)?, Vec::new());
            let start_bytes =
                file.metadata()?.len().saturating_sub(LAST_WORDS_BYTES).max(self.log_start_bytes);
            file.seek(SeekFrom::Start(start_bytes))?;
            file.take(LAST_WORDS_BYTES).read_to_end(&mut tail).map(|_| tail)
        };
        Some(match String::from_utf8_lossy(&tail().unwrap_or_default()).trim().lines().last() {
            Some(line) => format!("{how}, after saying {:?}", line.trim()),
            None => how,
        })
    }

    pub fn trim_log(&mut self) {
        if trim(&self.log) {
            self.log_start_bytes = 0;
        }
    }

    pub fn ask_to_stop(&self) {
        self.signal(Signal::TERM);
    }

    /// It must have been asked to.
    pub async fn stopped(self) {
        self.wait(STOP_TIME).await;
    }

    fn signal(&self, signal: Signal) {
        // It fails only if all have ended.
        let _ = kill_process_group(Pid::from_child(&self.child), signal);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.child.wait();
    }
}

/// Keeps one earlier log. Children append, so the file may be emptied under them.
fn trim(log: &std::path::Path) -> bool {
    let is_long = fs::metadata(log).is_ok_and(|log| log.len() > MAX_LOG_BYTES);
    if is_long {
        let copied = fs::copy(log, log.with_added_extension("old"));
        if let Err(cause) = File::options().write(true).open(log).and_then(|log| log.set_len(0)).and(copied) {
            tracing::warn!("cannot rotate {}: {cause}", log.display());
        }
    }
    is_long
}

/// One job, and the runs of its program.
#[derive(Default)]
pub struct Kept {
    pub process: Option<Process>,
    /// The present run has been seen to work.
    pub is_ready: bool,
    /// Why the last run failed, until one works.
    pub failure: Option<String>,
    pause: Duration,
    next_start: Option<Instant>,
}

impl Kept {
    pub fn is_due(&self) -> bool {
        self.process.is_none() && self.next_start.is_none_or(|at| at <= Instant::now())
    }

    pub fn is_starting(&self) -> bool {
        self.process.is_some() && !self.is_ready
    }

    pub fn hurry(&mut self) {
        self.next_start = None;
    }

    pub fn works(&mut self) {
        (self.is_ready, self.failure) = (true, None);
    }

    /// Ends what is left of the run. The pause doubles while runs are short.
    pub fn fail(&mut self, why: String) {
        let ran_long = self.process.take().is_some_and(|process| process.began.elapsed() > LONGEST_PAUSE);
        self.pause = if ran_long { FIRST_PAUSE } else { (2 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE) };
        if self.failure.as_ref() != Some(&why) {
            tracing::warn!("SMB: {why}");
        }
        (self.is_ready, self.failure, self.next_start) =
            (false, Some(why), Some(Instant::now() + self.pause));
    }
}
