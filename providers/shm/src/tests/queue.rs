//! The ring and the channel against plain queues.

use std::collections::VecDeque;

use proptest::prelude::*;
use weft_transport::{LinkId, Sink};

use crate::channel::{Channel, Reader, SEGMENT_LEN, Side};
use crate::endpoint_segment::EndpointSegment;
use crate::pool::Pool;
use crate::ring::{self, Consumer, Producer};
use crate::segment::Segment;

const LINES: usize = 7;
const LEN: usize = ring::footprint(LINES);

proptest! {
    #![proptest_config(super::seeded(64))]

    #[test]
    fn a_ring_is_a_queue(steps in prop::collection::vec(prop::option::of((1..300usize, 0..12u32)), 0..200)) {
        let (segment, _) = Segment::create(LEN).unwrap();
        let mut producer = Producer::<_, LINES>::new(segment.window::<LEN>(0));
        let mut consumer = Consumer::<_, LINES>::new(segment.window::<LEN>(0));
        let mut model = VecDeque::new();
        for step in steps {
            if let Some((wanted, ahead)) = step {
                // Content that looks like the stamps of the next lap.
                let decoy = (producer.position() as u32 + ahead).to_ne_bytes();
                let record: Vec<u8> = decoy.into_iter().cycle().take(producer.room(wanted)).collect();
                prop_assert!(!record.is_empty() || !model.is_empty());
                if !record.is_empty() {
                    let (first, second) = record.split_at(record.len() / 3);
                    producer.push(ahead as u16, first, second.into());
                    model.push_back((ahead as u16, record));
                }
            } else {
                let mut popped = None;
                consumer.pop(|kind, content| {
                    popped = Some((kind, content.to_vec()));
                    Ok(())
                }).unwrap();
                prop_assert_eq!(popped, model.pop_front());
            }
        }
    }

    #[test]
    fn channels_that_share_a_pool_are_byte_queues(
        steps in prop::collection::vec((0..12usize, 0..80usize, 0..20u32, 0..5u8), 0..120)
    ) {
        let (own, file) = EndpointSegment::create().unwrap();
        let mut pool = Pool::new();
        let mut links: Vec<_> = (0..12).map(|id| {
            let (rings, _) = Segment::create(SEGMENT_LEN).unwrap();
            let [from, to] = [Side::Caller, Side::Callee].map(|side| {
                Channel::new(id, side, &rings, EndpointSegment::map_peer(std::os::fd::AsFd::as_fd(&file)).unwrap())
            });
            (from, to, Vec::<u8>::new())
        }).collect();
        let source = super::rig::noise(1 << 20);
        let drain = |to: &mut Channel, model: &mut Vec<u8>| {
            let mut received = Vec::new();
            if let Some(first) = to.peek() {
                to.read(first, &mut received, false).unwrap();
            }
            assert!(received == std::mem::take(model));
        };
        for (round, (id, head, scale, action)) in steps.into_iter().enumerate() {
            let (from, to, model) = &mut links[id];
            if action == 0 {
                drain(to, model);
                continue;
            }
            let (mut head, mut body) = source[round..][..head + (1 << scale) + round].split_at(head);
            while !body.is_empty() {
                let taken = from.write_some(&own, &mut pool, head, body.into());
                if taken == 0 {
                    prop_assert!(!model.is_empty());
                    break;
                }
                for part in if taken > head.len() { [head, &body[..taken - head.len()]] } else { [&head[..taken], &[]] } {
                    model.extend_from_slice(part);
                }
                (head, body) = (&head[taken.min(head.len())..], &body[taken.saturating_sub(head.len())..]);
            }
        }
        links.iter_mut().for_each(|(_, to, model)| drain(to, model));
    }
}

#[test]
fn a_piece_from_memory_is_copied_to_its_landing_if_that_holds_it() {
    let (link, bytes) = (LinkId(0), super::rig::noise(5016));
    for (room, lands) in [(0, false), (4999, false), (5000, true), (9000, true)] {
        let mut log = super::rig::Log { landing: vec![0; room], ..Default::default() };
        log.opened(link, &[], &[]);
        (&mut log as &mut dyn Sink, link).take_cold(&bytes[..16], &bytes[16..]);
        assert!(log.received[&link] == bytes);
        assert_eq!(log.landing.starts_with(&bytes[16..]), lands);
    }
}
