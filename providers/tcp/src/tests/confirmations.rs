use weft_transport::Transport;

use super::rig::*;

#[test]
fn a_write_is_confirmed_in_the_next_poll_and_only_if_that_is_awaited() {
    let (mut a, mut b) = (Peer::new(), Peer::new());
    let (out, _) = a.join(&mut b);
    a.tcp.write(out, b"unawaited", &[], false);
    assert_eq!(a.poll().figures, [0], "only the figure that follows `opened`");

    a.record.awaits = true;
    (0..10).for_each(|_| _ = a.tcp.write(out, b"head", b"body", true));
    a.tcp.progress(&mut a.record);
    assert_eq!(a.record.figures, [0, 0]);
    assert_eq!(a.poll().figures, [0, 0], "nothing more is asked");
}

#[test]
fn confirmed_bytes_survive_an_end_with_unread_input() {
    let (mut a, mut b) = (Peer::new(), Peer::new());
    let (out, into) = a.join(&mut b);
    a.record.awaits = true;
    let taken = a.tcp.write(out, &[], &pattern(2 << 20), false).taken;
    let unsent = *a.poll().figures.last().unwrap();
    assert!(0 < unsent && unsent < taken);
    // The kernel treats the socket of a process that ends with unread input alike.
    reset(&mut a, out);
    drop(a);
    until(|| !b.poll().closed.is_empty());
    assert!((taken - unsent..taken).contains(&b.record.input[&into].len()));
}

#[test]
fn confirmations_reach_a_sleeper_and_an_absent_application() {
    for is_asleep in [true, false] {
        let (mut a, mut b) = (Peer::new(), Peer::new());
        let (out, _) = a.join(&mut b);
        a.record.awaits = true;
        assert!(a.tcp.arm() && !is_readable(a.tcp.descriptor()));
        // Another thread writes more than the peer's window, but no more than there is room for.
        assert_eq!(a.tcp.write(out, &[], &pattern(300_000), false).taken, 300_000);
        until(|| {
            if is_asleep && is_readable(a.tcp.descriptor()) {
                a.tcp.progress(&mut a.record);
                assert!(a.tcp.arm());
            } else if !is_asleep && a.tcp.deadline().is_some_and(|due| due < soon()) {
                a.upkeep();
            }
            a.record.figures.len() > 2
                && b.poll().closed.is_empty()
                && a.record.figures.ends_with(&[0])
        });
        a.poll();
        assert!(a.tcp.arm() && !is_readable(a.tcp.descriptor()));
        assert!(a.tcp.deadline().unwrap() > soon());
    }
}

fn soon() -> std::time::Instant {
    std::time::Instant::now() + std::time::Duration::from_millis(100)
}

#[test]
fn parting_and_the_last_figure_count_what_is_sent_but_unacknowledged() {
    let (mut a, mut b) = (Peer::new(), Peer::new());
    let (out, into) = a.join(&mut b);
    a.record.awaits = true;
    deafen(&mut b, into);
    a.tcp.write(out, b"12345", &[], false);
    assert!(a.poll().figures.ends_with(&[0, 0]));
    a.record.awaits = false;
    a.tcp.part();
    assert!(a.poll().figures.ends_with(&[5]));
    a.tcp.write(out, b"67", &[], true);
    a.tcp.close(out);
    assert!(a.poll().figures.ends_with(&[7]) && a.record.closed.len() == 1);
}
