//! `fi_top` on real processes, over shared memory and loopback.

mod actor;
mod causes;
mod forms;
mod readers;

use std::process::Command;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Trial};

use crate::actor::Actor;

const FI_TOP: &str = env!("CARGO_BIN_EXE_fi_top");

fn main() {
    if let Ok(provider) = std::env::var(actor::ROLE) {
        return actor::act(&provider);
    }
    macro_rules! trials {
        ($($module:ident: [$($name:ident),* $(,)?]),* $(,)?) => {
            vec![$($(Trial::test(stringify!($name), || { $module::$name(); Ok(()) }),)*)*]
        };
    }
    let mut trials = trials! {
        causes: [
            a_receive_names_the_tags_that_came_instead,
            a_long_send_names_the_receives_that_are_posted,
            a_stopped_peer_is_named_by_those_that_wait_for_it,
            a_peer_that_is_away_is_named_with_its_time,
            a_sender_is_held_back_by_the_budget,
            an_address_does_not_answer,
            a_cycle_is_found_across_files,
            a_process_that_is_stuck_in_a_call_or_silent_is_reported,
            an_old_receive_keeps_its_age_among_new_ones,
        ],
        forms: [
            the_tables_show_peers_queues_and_rates,
            a_layer_hides_its_lower_endpoints_and_udp_is_listed,
            names_stay_text_in_every_form,
            a_missing_process_or_a_bad_file_is_explained,
        ],
        readers: [readers_that_misbehave_hold_up_nobody],
    };
    let stranger = Trial::test("another_user_gets_no_answer", || {
        readers::another_user_gets_no_answer();
        Ok(())
    });
    // Only root can be someone else.
    trials.push(stranger.with_ignored_flag(!rustix::process::geteuid().is_root()));
    // They mostly sleep.
    libtest_mimic::run(&Arguments { test_threads: Some(4), ..Arguments::from_args() }, trials)
        .exit();
}

fn fi_top(options: &[&str], actors: &[&Actor]) -> Result<String, String> {
    let pids = actors.iter().map(|actor| actor.pid());
    let output = Command::new(FI_TOP).args(options).args(pids).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// Whether a line has these parts in this order, where `*` stands for anything.
fn has_line(text: &str, pattern: &str) -> bool {
    let fits = |line: &str| {
        pattern.split('*').try_fold(line, |rest, part| Some(rest.split_once(part)?.1)).is_some()
    };
    text.lines().any(fits)
}

/// Asks until the output has all those lines, and returns it.
fn eventually(options: &[&str], actors: &[&Actor], patterns: &[&str]) -> String {
    let deadline = Instant::now() + Duration::from_secs(40);
    loop {
        let text = fi_top(options, actors).unwrap();
        let Some(missing) = patterns.iter().find(|it| !has_line(&text, it)) else { return text };
        assert!(Instant::now() < deadline, "no line says: {missing}\n{text}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Ranks 0 and 1, of which the first has sent tag 8 to the second.
fn pair(provider: &str, settings: &[(&str, &str)]) -> [Actor; 2] {
    let [mut a, mut b] = [0, 1].map(|rank| Actor::start(provider, rank, settings));
    a.tell(&format!("peer {}", b.address));
    b.tell(&format!("peer {}", a.address));
    a.tell("send 8 8");
    a.tell("finish");
    [a, b]
}
