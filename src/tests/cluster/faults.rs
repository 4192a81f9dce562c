//! The faults. Any number of nodes may suffer those that lose no synced byte, and a minority the others.

use std::fs;
use std::iter::repeat_n;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use super::host::{ELECTION_TIMEOUT, HOUR_MS};
use super::run::Run;
use crate::Message;
use crate::clock::Clock;
use crate::format::names::offset_name;
use crate::tests::support::{SEGMENT, Snapshot, is_segment};

type Fault = (&'static str, fn(&mut Run, u64));

const PASSING: [Fault; 7] = [
    ("kill", |run, id| run.host(id).kill()),
    ("power cut", |run, id| run.cut_power(id, |_, _| {})),
    ("power cut", |run, id| run.cut_power(id, |_, _| {})),
    ("hung disk", |run, id| run.host(id).disk.gate.shut(true)),
    ("partition", Run::isolate),
    ("cut links", Run::cut_links),
    ("clean stop", |run, id| drop(run.host(id).node.take())),
];

const DAMAGING: [Fault; 7] = [
    ("flipped bit in any file", |run, id| run.cut_power(id, Run::flip_anywhere)),
    ("flipped bit near the log's end", |run, id| run.cut_power(id, Run::flip_near_end)),
    ("overwritten block", |run, id| run.cut_power(id, Run::overwrite_block)),
    ("flipped bit in a running node", Run::flip_while_running),
    ("lost file", |run, id| run.cut_power(id, Run::lose_file)),
    ("lost disk", |run, id| run.cut_power(id, |_, files| files.clear())),
    ("removal and return", Run::remove_and_add),
];

/// A kind of round, with how many in a hundred are of it. It gets the nodes in a random order.
type Round = (usize, fn(&mut Run, &[u64]));

const ROUNDS: [Round; 6] = [
    (45, Run::passing_faults),
    (30, Run::damage),
    (7, Run::power_cut_of_all),
    (8, |run, _| run.damage_in_the_only_copy_that_is_up()),
    (7, Run::clock_step),
    (3, Run::fork),
];

impl Run {
    /// Makes a few faults, and heals them. Returns how many. The first rounds take each kind in turn, three times.
    pub fn round(&mut self, number: usize) -> usize {
        let before = self.faults();
        let mut ids = self.ids();
        self.rng.shuffle(&mut ids);
        if self.rng.bool() {
            let leader = self.await_leader();
            ids.sort_by_key(|&id| id != leader);
        }
        let weighted: Vec<Round> = ROUNDS.iter().flat_map(|&round| repeat_n(round, round.0)).collect();
        let (_, round) = match number < 3 * ROUNDS.len() {
            true => ROUNDS[number % ROUNDS.len()],
            false => weighted[self.rng.usize(..weighted.len())],
        };
        round(self, &ids);
        self.heal();
        self.faults() - before
    }

    pub fn heal(&mut self) {
        self.network.change(|state| state.cut.clear());
        self.hosts.iter().for_each(|host| host.disk.gate.shut(false));
        self.start_all();
        self.sends.store(true, Ordering::Relaxed);
        if !self.damaged.is_empty() {
            self.settle();
        }
    }

    fn faults(&self) -> usize {
        self.history.iter().filter(|line| line.starts_with("fault")).count()
    }

    fn minority(&self) -> usize {
        self.hosts.len() / 2
    }

    fn make(&mut self, (name, fault): Fault, id: u64) {
        self.history.push(format!("fault of node {id}: {name}"));
        fault(self, id);
        let pause = ELECTION_TIMEOUT.mul_f64(self.rng.f64().powi(3));
        self.pass_time(pause);
    }

    fn make_any(&mut self, faults: &[Fault], ids: &[u64]) {
        for &id in ids {
            let fault = faults[self.rng.usize(..faults.len())];
            self.make(fault, id);
        }
    }

    fn passing_faults(&mut self, ids: &[u64]) {
        let count = self.rng.usize(1..=ids.len());
        self.make_any(&PASSING, &ids[..count]);
        if count <= self.minority() {
            self.history.push("the majority must go on".into());
            self.await_appends(8);
        } else {
            let pause = ELECTION_TIMEOUT.mul_f64(3.0 * self.rng.f64());
            self.pass_time(pause);
        }
    }

    fn damage(&mut self, ids: &[u64]) {
        self.settle();
        let (damaged, others) = ids.split_at(self.rng.usize(1..=self.minority()));
        self.damaged = damaged.to_vec();
        // A change of the members needs all the others.
        self.make_any(&DAMAGING, &damaged[..1]);
        self.make_any(&DAMAGING[..DAMAGING.len() - 1], &damaged[1..]);
        self.start_all();
        let count = self.rng.usize(..=others.len());
        self.make_any(&PASSING, &others[..count]);
    }

    fn power_cut_of_all(&mut self, ids: &[u64]) {
        self.settle();
        self.cut_power_of(ids);
        self.history.push("a majority is back, and must go on".into());
        ids[self.minority()..].iter().for_each(|&id| self.start(id));
        self.await_appends(8);
    }

    /// Only a bare majority has some appends. All of those nodes go down, and one comes back without them.
    fn damage_in_the_only_copy_that_is_up(&mut self) {
        self.settle();
        let leader = self.await_leader();
        let mut ids = self.ids();
        ids.sort_by_key(|&id| id == leader);
        let (behind, ahead) = ids.split_at(self.minority());
        behind.iter().for_each(|&id| self.make(("partition", Self::isolate), id));
        self.await_appends(8);
        self.cut_power_of(ahead);
        self.damaged = vec![ahead[0]];
        let flip = |run: &mut Self, id| {
            run.cut_power(id, |run, files| {
                files.retain(|path, _| !path.ends_with("uringlog.durable"));
                run.flip_near_end(files);
            });
        };
        self.make(("flipped bit in the only copy that comes back", flip), ahead[0]);
        self.start(ahead[0]);
        self.network.change(|state| state.cut.clear());
        self.pass_time(ELECTION_TIMEOUT * 5);
    }

    fn clock_step(&mut self, ids: &[u64]) {
        self.settle();
        let step = |run: &mut Self, id| {
            let step_ms = run.rng.choice([-48, 2, 48]).unwrap() * HOUR_MS;
            run.host(id).clock.0.store(step_ms, Ordering::Relaxed);
        };
        self.make(("clock step", step), ids[0]);
        let stepped = ids[0];
        self.operate(|operator| operator.transfer(Some(stepped)));
        let true_ms = Clock::default().now_ms();
        assert!(
            self.nodes().all(|(_, node)| node.now_ms().abs_diff(true_ms) < 60_000),
            "a node has the wrong time"
        );
        self.await_appends(8);
        let other = self.rng.usize(..ids.len());
        self.make_any(&PASSING, &ids[other..=other]);
        self.heal();
        self.await_appends(8);
        self.host(stepped).clock.0.store(0, Ordering::Relaxed);
        // The others must read the clock again before another is wrong.
        self.settle();
    }

    /// Copies of the directories run apart, and one of them ends up in the place of a node's own.
    fn fork(&mut self, ids: &[u64]) {
        self.settle();
        self.sends.store(false, Ordering::Relaxed);
        self.cut_power_of(ids);
        let files: Vec<Snapshot> = self.hosts.iter_mut().map(|host| host.cut_power()).collect();
        let (odd, majority) = (ids[0], self.minority() + 1);
        let mut trial = Self::new(&files, self.rng.u64(..1 << 32));
        trial.sends.store(false, Ordering::Relaxed);
        ids[..majority].iter().for_each(|&id| trial.start(id));
        if self.rng.bool() {
            // Retention deletes all that it has in common with the others, and its term gets ahead of theirs.
            trial.sends.store(true, Ordering::Relaxed);
            trial.await_appends(250);
            ids[..majority].iter().for_each(|&id| trial.operate(|operator| operator.transfer(Some(id))));
            trial.sends.store(false, Ordering::Relaxed);
        }
        let end = trial.append_aside("trial");
        let has_it =
            |trial: &mut Self| (trial.host(odd).node.as_ref()?.status().acknowledged >= end).then_some(());
        trial.wait_for("the copy has its message", has_it);
        drop(trial.host(odd).node.take());
        let copy = trial.host(odd).cut_power();
        drop(trial);

        self.history.push(format!("fault of node {odd}: a copy that has run apart"));
        for (&id, files) in self.ids().iter().zip(&files) {
            self.host(id).put_files(if id == odd { &copy } else { files }, id);
        }
        ids[1..].iter().for_each(|&id| self.start(id));
        let end = self.append_aside("truth");
        if self.rng.bool() {
            // It is there for an election.
            let all_know =
                |run: &mut Self| run.nodes().all(|(_, node)| node.status().acknowledged >= end).then_some(());
            self.wait_for("the others have their message", all_know);
            ids[1..].iter().for_each(|&id| drop(self.host(id).node.take()));
            self.start_unseen(odd);
            self.pass_time(ELECTION_TIMEOUT);
            self.start_all();
        } else {
            self.start_unseen(odd);
        }
        let (id, failure) = self.wait_for("the copy stops", |run| run.failure());
        assert!(id == odd && failure.to_string().contains("diverged"), "node {id}: {failure}");
        self.damaged = vec![odd];
        self.cut_power(odd, |_, files| files.clear());
    }

    /// Appends to a topic that the clients do not read, and returns the end of that.
    fn append_aside(&mut self, body: &str) -> u64 {
        self.wait_for("the leader takes an append", |run| {
            let store = run.nodes().find(|(id, _)| Some(*id) == run.leader())?.1.store();
            Some(store.append(Message::new("aside", body)).ok()?.wait().ok()?.end.0)
        })
    }

    fn remove_and_add(&mut self, id: u64) {
        self.operate(|operator| {
            let is_member = operator.status()?.members.iter().any(|member| member.id == id);
            if is_member { operator.remove(id) } else { Ok(()) }
        });
        self.cut_power(id, |_, files| files.clear());
        self.await_appends(4);
        self.operate(|operator| operator.add(id, &super::network::address(id)));
    }

    fn isolate(&mut self, id: u64) {
        let links = self.ids().into_iter().flat_map(|other| [(id, other), (other, id)]);
        self.network.change(|state| state.cut.extend(links));
    }

    fn cut_links(&mut self, id: u64) {
        let links = self.ids().into_iter().flat_map(|other| [(id, other), (other, id)]);
        let links: Vec<(u64, u64)> = links.filter(|_| self.rng.bool()).collect();
        self.network.change(|state| state.cut.extend(links));
    }

    fn cut_power(&mut self, id: u64, spoil: impl FnOnce(&mut Self, &mut Snapshot)) {
        let mut files = self.host(id).cut_power();
        spoil(self, &mut files);
        let seed = self.rng.u64(..);
        self.host(id).put_files(&files, seed);
    }

    /// All at the same moment.
    fn cut_power_of(&mut self, ids: &[u64]) {
        ids.iter().for_each(|&id| self.host(id).freeze(true));
        for &id in ids {
            self.history.push(format!("fault of node {id}: power cut, together with others"));
            self.cut_power(id, |_, _| {});
        }
    }

    /// A number below `len`. It takes one step of the generator, so that a seed's later faults do not depend on `len`.
    fn below(&mut self, len: usize) -> usize {
        (self.rng.f64() * len as f64) as usize
    }

    fn any_file(&mut self, files: &Snapshot) -> PathBuf {
        // A store has few of its own files, and they are the ones that matter.
        let is_own = self.rng.bool();
        let paths = files
            .iter()
            .filter(|(path, bytes)| !bytes.is_empty() && (!is_own || path.components().count() == 2));
        let paths: Vec<&PathBuf> = paths.map(|(path, _)| path).collect();
        paths[self.below(paths.len())].clone()
    }

    fn flip(&mut self, files: &mut Snapshot, path: &PathBuf, within_last: usize) {
        let bytes = files.get_mut(path).unwrap();
        let used = used_len(bytes).max(1);
        let at = used - 1 - self.below(used.min(within_last));
        bytes[at] ^= 1 << self.rng.u8(..8);
        self.history.push(format!("byte {at} of {used} in {}", path.display()));
    }

    fn flip_anywhere(&mut self, files: &mut Snapshot) {
        let path = self.any_file(files);
        self.flip(files, &path, usize::MAX);
    }

    fn flip_near_end(&mut self, files: &mut Snapshot) {
        let path = last_segment(files);
        self.flip(files, &path, 4000);
    }

    fn overwrite_block(&mut self, files: &mut Snapshot) {
        let path = last_segment(files);
        let bytes = files.get_mut(&path).unwrap();
        let at = self.below(used_len(bytes)) / 512 * 512;
        self.rng.fill(&mut bytes[at..at + 512]);
        self.history.push(format!("the block at {at} of {}", path.display()));
    }

    fn lose_file(&mut self, files: &mut Snapshot) {
        let path = self.any_file(files);
        self.history.push(path.display().to_string());
        files.remove(&path);
    }

    fn flip_while_running(&mut self, id: u64) {
        let stats = self.host(id).node.as_ref().unwrap().store().stats();
        let offset =
            stats.min_offset.0 + self.below((stats.dispatched.0 - stats.min_offset.0) as usize) as u64;
        let bit = 1 << self.rng.u8(..8);
        let path = self
            .host(id)
            .disk
            .simulator
            .store()
            .join("commitlog")
            .join(offset_name(offset / SEGMENT * SEGMENT));
        // Retention may just have deleted it.
        let Ok(file) = fs::OpenOptions::new().read(true).write(true).open(path) else { return };
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset % SEGMENT).unwrap();
        file.write_all_at(&[byte[0] ^ bit], offset % SEGMENT).unwrap();
        self.history.push(format!("log offset {offset}"));
    }
}

fn used_len(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)
}

fn last_segment(files: &Snapshot) -> PathBuf {
    let is_used = |(path, bytes): &(&PathBuf, &Vec<u8>)| {
        is_segment(path) && path.parent().unwrap().ends_with("commitlog") && used_len(bytes) > 0
    };
    files.iter().rfind(is_used).unwrap().0.clone()
}
