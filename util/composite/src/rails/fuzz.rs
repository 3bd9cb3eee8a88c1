//! Feeds any bytes to all that reads a subflow.

use weft_api::{Error, Result};
use weft_transport::{LinkId, Sink, Ticket};

use super::frame::{Control, Hello};
use super::links::Links;
use super::reader::{Item, Reader};

/// Reads the bytes as a grant, as all that a caller sends, and as what follows a hello on two subflows.
pub fn fuzz(bytes: &[u8]) {
    super::plane::fuzz(bytes);
    let (mut reader, mut rest) = (Reader::default(), bytes);
    while let Ok(Some(item)) = reader.next(&mut rest) {
        if let Item::Control(control) = item {
            assert!(bytes[..bytes.len() - rest.len()].ends_with(&encoded(&control)));
        }
    }

    let (mut links, mut engine) = (Links::new(vec![vec![0].into()], 0), Counter(0));
    let places = [(0, LinkId(0)), (1, LinkId(0)), (0, LinkId(1))];
    places.iter().for_each(|&place| links.opened(place, &[1], &mut engine));
    // With the seed zero, the first link's token is known.
    for (name, joins) in [(0, 0), (1, 1 << 32)] {
        let hello = Control::Hello(Hello { token: 7, joins, name, rails: Vec::new() });
        links.receive(places[name as usize], &encoded(&hello), &mut engine);
    }
    let second_half = &bytes[bytes.len() / 2..];
    for (place, bytes) in places.into_iter().zip([bytes, second_half, bytes]) {
        bytes.chunks(13).for_each(|piece| links.receive(place, piece, &mut engine));
        links.tick(true);
    }
    links.report(&mut engine);
    assert!(engine.0 <= 3 * bytes.len(), "more was delivered than had arrived");
}

fn encoded(control: &Control) -> Vec<u8> {
    let mut bytes = Vec::new();
    control.encode(&mut bytes);
    bytes
}

/// Counts the bytes that are delivered.
struct Counter(usize);

impl Sink for Counter {
    fn opened(&mut self, _link: LinkId, _peer: &[u8], _data: &[u8]) {}

    fn receive(&mut self, _link: LinkId, bytes: &[u8]) {
        self.0 += bytes.len();
    }

    fn landing(&mut self, _link: LinkId) -> Option<&mut [u8]> {
        None
    }

    fn landed(&mut self, _link: LinkId, _len: usize) {}

    fn fetched(&mut self, _link: LinkId, _ticket: Ticket, _outcome: Result<()>) {}

    fn closed(&mut self, _link: LinkId, _cause: Error) {}

    fn rejected(&mut self, _link: LinkId, _data: &[u8]) {}
}
