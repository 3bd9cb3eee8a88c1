//! The same scripts, over transports that lie at random.

use std::sync::Arc;

use weft_transport_kit::{Liar, Lie};

use super::cluster::Trouble;
use super::{for_each_seed, run};

fn run_with_lies(lies: &[Lie], chance: f32, least: Trouble) {
    let mut told = vec![0; lies.len()];
    let is_thorough = for_each_seed(super::QUICK, |seed| {
        let mut kept = None;
        run(seed, least, |world| {
            let liar = kept.insert(Liar::new(world, seed));
            liar.tell(lies, chance);
            weft_engine::fabric(Arc::new(liar.clone()))
        });
        let liar = kept.unwrap();
        told.iter_mut().zip(lies).for_each(|(sum, &lie)| *sum += liar.told(lie));
    });
    assert!(!is_thorough || !told.contains(&0), "{lies:?} were told {told:?} times");
}

#[test]
fn harmless_lies_change_no_completion() {
    run_with_lies(&Lie::HARMLESS, 0.2, Trouble::None);
}

#[test]
fn false_lengths_of_landings_cause_failures_but_no_false_success() {
    // Each costs a link, and there is an occasion in every poll.
    run_with_lies(&[Lie::Landed], 0.005, Trouble::UnderWay);
}

#[test]
fn false_dials_and_early_ends_cause_failures_but_no_false_success() {
    let lies = [Lie::Dials, Lie::ClosedFirst, Lie::Tickets, Lie::Links];
    run_with_lies(&lies, 0.2, Trouble::UnderWay);
}
