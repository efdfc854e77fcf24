//! Faults in any number, on any nodes. None of them destroys what a drive holds.

use super::Trial;
use crate::{Ailment, Check, Ending, Host, Noise};
use futures_util::future::{join, join_all};
use std::rc::Rc;
use std::time::Duration;
use tokio::time::sleep;
use varve_cluster::{ControllerRecord, NodeId, StoreRecord};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Crash,
    Blackout,
    Pause,
    Partition,
    OneWay,
    NetworkNoise,
    StateCut,
    StateNoise,
    StateDown,
    ClockJump,
    Drive,
}

impl Fault {
    pub const ALL: [Self; 11] = [
        Self::Crash,
        Self::Blackout,
        Self::Pause,
        Self::Partition,
        Self::OneWay,
        Self::NetworkNoise,
        Self::StateCut,
        Self::StateNoise,
        Self::StateDown,
        Self::ClockJump,
        Self::Drive,
    ];

    /// Its weight among the others, and its path in the coverage.
    fn facts(self) -> (usize, &'static str) {
        match self {
            Self::Crash => (5, "faults: crash"),
            Self::Blackout => (1, "faults: power cut to all"),
            Self::Pause => (5, "faults: pause"),
            Self::Partition => (5, "faults: partition"),
            Self::OneWay => (4, "faults: one-way partition"),
            Self::NetworkNoise => (4, "faults: network noise"),
            Self::StateCut => (3, "faults: cut off from the state"),
            Self::StateNoise => (3, "faults: state noise"),
            Self::StateDown => (1, "faults: state down"),
            Self::ClockJump => (1, "faults: wall clock jump"),
            Self::Drive => (2, "faults: drive errors and stalls"),
        }
    }
}

impl Trial {
    pub(super) fn ending(&self) -> Ending {
        self.dice.one_of(&[Ending::Kill, Ending::PowerCut])
    }

    /// How long a pipe may stay stalled after its cut has ended.
    pub(super) fn lag(&self) -> Duration {
        Duration::from_millis(self.dice.one_of(&[0, 0, 400, 3000, 9000]))
    }

    /// Mostly a store's owner or the controller.
    pub(super) fn victim(&self) -> Rc<Host> {
        let state = &self.cluster.state;
        let mut holders: Vec<_> =
            state.all::<StoreRecord>().iter().filter_map(|store| store.holder).collect();
        holders.extend(state.peek::<ControllerRecord>("").map(|office| office.holder));
        let wanted =
            self.dice.pick(holders).filter(|_| self.dice.percent(65)).map(|holder| NodeId(holder.node));
        self.members().into_iter().find(|host| Some(host.id) == wanted).unwrap_or_else(|| self.any_member())
    }

    pub(super) fn restart(&self, host: &Rc<Host>) {
        if !host.is_running() && host.exit().is_none() && !self.lost.borrow().contains(&host.id) {
            if self.dice.percent(15) {
                self.count("addresses changed");
                host.change_address();
            }
            self.cluster.start(host);
        }
    }

    pub(super) async fn storm(self: &Rc<Self>) -> Check {
        let dice = &self.dice;
        self.calm_since.set(None);
        let weights: Vec<_> = self.config.faults.iter().map(|fault| (fault.facts().0, *fault)).collect();
        let fault = async |_| {
            sleep(dice.millis(0..=dice.one_of(&[10, 1000, 7000]))).await;
            self.stir().await;
            self.inflict(dice.weighted(&weights), &self.victim()).await;
        };
        let command = async {
            for _ in 0..dice.below(3) {
                sleep(dice.millis(0..=dice.one_of(&[10, 1000, 5000]))).await;
                self.stir().await;
                self.any_command();
            }
        };
        join(join_all((0..dice.within(1..=4)).map(fault)), command).await;
        Ok(())
    }

    /// Around each of the cluster's timeouts, and well short of them.
    fn draw_duration(&self) -> Duration {
        self.dice.millis(self.dice.one_of(&[1..=400, 400..=2400, 2400..=3600, 4800..=7000, 5500..=11_000]))
    }

    fn draw_noise(&self) -> Noise {
        let rate = |_| self.dice.one_of(&[0, 0, 5, 30, 150]);
        let [delayed, lost, reset, duplicated, flipped] = [(); 5].map(rate);
        let longest_delay_ms = self.dice.one_of(&[50, 1000, 8000]);
        Noise { delayed: 2 * delayed, longest_delay_ms, lost, reset, duplicated, flipped }
    }

    /// Ends when the fault does.
    pub(super) async fn inflict(&self, fault: Fault, host: &Rc<Host>) {
        let (cluster, dice, lasting) = (&self.cluster, &self.dice, self.draw_duration());
        self.say(&format!("{fault:?} at {} for {lasting:?}", host.id));
        self.count(fault.facts().1);
        match fault {
            Fault::Crash => {
                if dice.percent(40) {
                    host.crash_after(dice.scaled(12) as u64, self.ending());
                } else {
                    cluster.crash(host, self.ending());
                }
                sleep(lasting).await;
                self.restart(host);
            }
            Fault::Blackout => {
                let members = self.members();
                members.iter().for_each(|host| cluster.crash(host, Ending::PowerCut));
                let restart = async |host| {
                    sleep(dice.millis(0..=lasting.as_millis() as usize)).await;
                    self.restart(host);
                };
                join_all(members.iter().map(restart)).await;
            }
            Fault::Pause => {
                host.pause(true);
                sleep(lasting / 2).await;
                self.stir().await;
                sleep(lasting / 2).await;
                host.pause(false);
            }
            Fault::Partition | Fault::OneWay => self.partition(host, fault == Fault::OneWay, lasting).await,
            Fault::NetworkNoise => {
                let noise = self.draw_noise();
                self.say(&format!("{noise:?}"));
                cluster.network.set_noise(noise);
                self.stir().await;
                sleep(lasting).await;
                cluster.network.set_noise(Noise::default());
            }
            Fault::StateCut => {
                cluster.state.cut(host.id);
                sleep(lasting).await;
                cluster.state.join(host.id);
            }
            Fault::StateNoise => {
                cluster.state.set_noise(Noise { lost: dice.one_of(&[50, 200, 500]), ..self.draw_noise() });
                sleep(lasting).await;
                cluster.state.set_noise(Noise::default());
            }
            Fault::StateDown => {
                cluster.state.go_down(lasting);
                sleep(lasting).await;
            }
            Fault::ClockJump => {
                host.machine.skew_wall_clock(dice.one_of(&[-1, 1]) * dice.scaled(1 << 30) as i64)
            }
            Fault::Drive => {
                let stalls = Ailment::Stalls(Duration::from_secs(dice.one_of(&[1, 7])));
                let ailment =
                    dice.one_of(&[Ailment::ReadErrors, Ailment::WriteErrors, Ailment::Hangs, stalls]);
                let disk = dice.pick(host.machine.plugged().into_values()).expect("it has a disk");
                self.say(&format!("{disk}: {ailment:?}"));
                self.ailing.set(self.ailing.get() || ailment == Ailment::ReadErrors);
                host.machine.afflict(disk, ailment, dice.one_of(&[10, 50, 100]), lasting);
                self.stir().await;
                sleep(lasting).await;
                // An I/O that began in the last moment still has its whole stall before it.
                if let Ailment::Stalls(stall) = ailment {
                    sleep(stall).await;
                }
            }
        }
        self.say(&format!("{fault:?} at {} ends", host.id));
        self.stir.notify_waiters();
    }

    /// Parts the host, and perhaps one more, from some or all of the others.
    async fn partition(&self, host: &Host, one_way: bool, lasting: Duration) {
        let (cluster, dice) = (&self.cluster, &self.dice);
        let mut far: Vec<_> =
            self.members().iter().map(|other| other.id).filter(|id| *id != host.id).collect();
        let mut near = vec![host.id];
        let third = far.swap_remove(dice.below(far.len()));
        match dice.below(10) {
            ..2 if !far.is_empty() => near.push(third),
            2..5 => far = vec![third],
            _ => far.push(third),
        }
        let mut cuts: Vec<_> = near.iter().flat_map(|a| far.iter().map(|b| (*a, *b))).collect();
        let reversed: Vec<_> = cuts.iter().map(|(from, to)| (*to, *from)).collect();
        if !one_way {
            cuts.extend(reversed);
        } else if dice.percent(50) {
            cuts = reversed;
        }
        let stateless = dice.percent(30);
        self.say(&format!("cut: {cuts:?}, and from the state: {stateless}"));
        cuts.iter().for_each(|(from, to)| cluster.network.cut(*from, *to));
        if stateless {
            cluster.state.cut(host.id);
        }
        self.stir().await;
        sleep(lasting).await;
        let lag = self.lag();
        cuts.iter().for_each(|(from, to)| cluster.network.join(*from, *to, lag));
        cluster.state.join(host.id);
    }
}
