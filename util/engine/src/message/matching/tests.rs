//! The matcher against two plain lists.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use slab::Slab;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Post(Pattern),
    Arrive(Label),
    Cancel(usize),
    Relabel(u32),
}

fn accepts(pattern: Pattern, label: Label) -> bool {
    (pattern.label.tag ^ label.tag) & !pattern.ignore == 0
        && (pattern.label.source == NO_SOURCE || pattern.label.source == label.source)
}

fn step() -> impl Strategy<Value = Step> {
    let label = || {
        (0u64..64, prop_oneof![0u32..3, Just(NO_SOURCE)])
            .prop_map(|(tag, source)| Label { tag, source })
    };
    let ignore = prop_oneof![6 => Just(0), 1 => 0u64..16, 1 => Just(u64::MAX)];
    prop_oneof![
        10 => (label(), ignore).prop_map(|(label, ignore)| Step::Post(Pattern { label, ignore })),
        10 => label().prop_map(Step::Arrive),
        2 => any::<usize>().prop_map(Step::Cancel),
        1 => (0u32..3).prop_map(Step::Relabel),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn matches_as_plain_lists_do(steps in prop::collection::vec(step(), 0..400)) {
        let (mut posted, mut waiting) = (PostedIndex::default(), UnexpectedIndex::default());
        let (mut receives, mut messages) = (Vec::<(u32, Pattern)>::new(), Vec::<(u32, Label)>::new());
        let mut slots = Slab::new();
        for step in steps {
            match step {
                Step::Post(pattern) => {
                    let at = messages.iter().position(|&(_, label)| accepts(pattern, label));
                    let expected = at.map(|at| messages.remove(at).0);
                    prop_assert_eq!(waiting.first(pattern), expected);
                    if let Some(slot) = expected {
                        waiting.remove(slot);
                        slots.remove(slot as usize);
                    } else {
                        let slot = slots.insert(()) as u32;
                        posted.push(slot, pattern);
                        receives.push((slot, pattern));
                    }
                }
                Step::Arrive(label) => {
                    let at = receives.iter().position(|&(_, pattern)| accepts(pattern, label));
                    let expected = at.map(|at| receives.remove(at).0);
                    prop_assert_eq!(posted.first(label), expected);
                    if let Some(slot) = expected {
                        posted.remove(slot);
                        slots.remove(slot as usize);
                    } else {
                        let slot = slots.insert(()) as u32;
                        waiting.push(slot, label);
                        messages.push((slot, label));
                    }
                }
                Step::Cancel(pick) if !receives.is_empty() => {
                    let (slot, pattern) = receives.remove(pick % receives.len());
                    prop_assert_eq!(posted.source(slot), pattern.label.source);
                    posted.remove(slot);
                    slots.remove(slot as usize);
                }
                Step::Cancel(_) => {}
                Step::Relabel(source) => {
                    for (_, label) in messages.iter_mut().filter(|(_, label)| label.source == NO_SOURCE) {
                        label.source = source;
                    }
                    waiting.relabel(|slot| messages.iter().find(|known| known.0 == slot).unwrap().1.source);
                }
            }
        }
    }
}
