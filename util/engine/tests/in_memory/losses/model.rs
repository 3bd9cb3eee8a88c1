//! What the processes of a job must have seen.

use std::collections::HashMap;

use super::job::{EAGER_LIMIT, Job};
use super::process::{Activity, Alarm, Arrival, Send};

/// How often the seeds have met what they are meant to.
#[derive(Debug, Default)]
pub struct Reached {
    delivered: usize,
    after_a_close: usize,
    after_a_death: usize,
    despite_a_reset: usize,
    despite_a_cut: usize,
    told_on_both_sides: usize,
    pub told_of_a_restart: usize,
}

impl Reached {
    pub fn is_complete(&self) -> bool {
        let Self { delivered, after_a_close, after_a_death, despite_a_reset, .. } = *self;
        let rarer = [self.despite_a_cut, self.told_on_both_sides, self.told_of_a_restart];
        ![delivered, after_a_close, after_a_death, despite_a_reset].contains(&0)
            && !rarer.contains(&0)
    }
}

pub fn check(job: &Job, reached: &mut Reached) {
    // For each message: who got it, in which of its receives, and when.
    let mut arrivals = HashMap::new();
    for (receiver, process) in job.processes.iter().enumerate() {
        for (receive, arrival) in process.arrivals.iter().enumerate() {
            let Some(Arrival { number, place }) = *arrival else { continue };
            let earlier = arrivals.insert(number, (receiver, receive, place));
            assert!(earlier.is_none(), "message {number} arrived twice");
        }
    }
    let processes = 0..job.processes.len();
    for (sender, receiver) in processes.clone().flat_map(|a| processes.clone().map(move |b| (a, b)))
    {
        let sends = job.processes[sender].sends.iter();
        let sends = sends.filter(|send| send.to == job.processes[receiver].address).map(|send| {
            let arrival = arrivals.get(&send.number).filter(|arrival| arrival.0 == receiver);
            (send, arrival.map(|&(_, receive, place)| (receive, place)))
        });
        check_channel(job, (sender, receiver), &sends.collect::<Vec<_>>(), reached);
    }
    let has_had_faults = processes
        .clone()
        .any(|a| job.processes[a].has_ended() || processes.clone().any(|b| job.resets(a, b) > 0));
    for process in job.processes.iter().filter(|it| !it.has_ended()) {
        for send in process.sends.iter().filter(|it| !it.is_reported) {
            assert!(send.has_failed, "{send:?} hangs");
            assert!(has_had_faults, "{send:?} has failed without a cause");
        }
        assert!(has_had_faults || process.alarms.is_empty(), "{:?}", process.alarms);
    }
}

/// `sends` are those to the receiver's address, each with the receive and the place of its arrival.
fn check_channel(
    job: &Job,
    (sender, receiver): (usize, usize),
    sends: &[(&Send, Option<(usize, usize)>)],
    reached: &mut Reached,
) {
    let (from, to) = (&job.processes[sender], &job.processes[receiver]);
    let receives = sends.iter().filter_map(|(_, arrival)| arrival.map(|(receive, _)| receive));
    assert!(receives.is_sorted(), "the messages from {sender} to {receiver} are out of order");
    if to.has_ended() {
        return;
    }
    let resets = job.resets(sender, receiver);
    let about = |alarm: &&Alarm, peer| alarm.peer.is_none_or(|own| own == peer);
    let warning = to.alarms.iter().find(|it| it.is_incoming && about(it, from.address));
    let is_sender_told = from.alarms.iter().any(|it| !it.is_incoming && about(&it, to.address));

    for (index, &(send, arrival)) in sends.iter().enumerate() {
        // A dead process sends nothing again: no inject, and nothing that a cut rail has lost.
        let is_owed = send.is_reported
            && job.addressees[send.number] == Some(receiver)
            && !((send.is_inject || job.cuts > 0) && from.activity == Activity::Killed);
        if !is_owed {
            continue;
        }
        if arrival.is_some() {
            reached.delivered += 1;
            reached.after_a_close += usize::from(from.activity == Activity::Closed);
            reached.after_a_death += usize::from(from.activity == Activity::Killed);
            reached.despite_a_reset += usize::from(resets > 0);
            reached.despite_a_cut += usize::from(job.cuts > 0);
            continue;
        }
        let loss = format!("{send:?} from {sender} to {receiver} is lost");
        if job.has_outlived_predecessor(sender, receiver) {
            // It may have gone to the predecessor, which only a confirmation can show.
            let could_know = job.confirms && !from.has_ended() && resets == 0;
            assert!(is_sender_told || !could_know, "{loss}, and its sender was not told");
            reached.told_of_a_restart += usize::from(could_know);
            continue;
        }
        assert!(resets > 0, "{loss}, though no link broke");
        // The receive of a long message fails by itself, perhaps after later ones have completed.
        let next = sends[index..].iter().filter_map(|(_, arrival)| *arrival).map(|it| it.1).min();
        if let Some(next) = next.filter(|_| send.len <= EAGER_LIMIT && !from.has_ended()) {
            assert!(
                warning.is_some_and(|it| it.place < next),
                "{loss}, and a later one came first"
            );
        }
        // A sender that has gone has at most written a warning.
        if !from.has_ended() {
            assert!(warning.is_some(), "{loss}, and its receiver was not told");
            // A second reset can lose the answer that would have told it.
            assert!(is_sender_told || resets > 1, "{loss}, and its sender was not told");
            reached.told_on_both_sides += usize::from(is_sender_told);
        }
    }
}
