//! The contract test tells a liar from an honest transport.

use weft_api::Info;
use weft_transport::Network;
use weft_transport_kit::sim::{Conditions, Direct, World};
use weft_transport_kit::{Contract, Liar, Lie};

fn broken_clauses(lies: &[Lie]) -> Vec<&'static str> {
    let world = World::new(0, Conditions { direct: Direct::Late, ..Conditions::default() });
    let liar = Liar::new(world.clone(), 0);
    liar.tell(lies, 0.5);
    Contract::new(|| liar.open(&Info::default()).unwrap())
        .reopening(|at| {
            let mut info = Info::default();
            info.src_addr = Some(at.clone());
            liar.open(&info).unwrap()
        })
        .with_clock(world)
        .with_direct_transfers()
        .broken_clauses()
}

#[test]
fn with_no_lie_to_tell_it_keeps_the_contract() {
    assert_eq!(broken_clauses(&[]), [""; 0]);
}

#[test]
fn the_contract_finds_its_lies() {
    use Lie::*;
    for lie in [Taken, Tickets, Links, Grants, Landed, Dials, ClosedFirst] {
        assert!(!broken_clauses(&[lie]).is_empty(), "{lie:?} went unnoticed");
    }
}
