//! efa's options, and its use of the device's reads and writes.

use std::env;
use std::mem::MaybeUninit;

use weft_api::{
    Access, AvAttr, AvFlags, Bind, EndpointOption, EndpointType, Errno, MrMode, PeerId,
    RemoteSegment, Resource,
};
use weft_transport_kit::Contract;

use crate::emulator::Emulator;
use crate::harness::{End, Site, for_each};

const EMULATED_READ: EndpointOption = EndpointOption((-(0xEFA << 16) + 1) as u32);
const EMULATED_WRITE: EndpointOption = EndpointOption(EMULATED_READ.0 + 1);
const USE_DEVICE_RDMA: EndpointOption = EndpointOption(EMULATED_READ.0 + 3);
const LEN: usize = 1 << 20;
const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

fn site() -> Site {
    Site::open(weft_efa::provider(), EndpointType::RDM).unwrap()
}

/// Endpoints with their numbers, of which the first has a link to each other.
fn linked<const COUNT: usize>(site: &Site) -> [(End, PeerId); COUNT] {
    let vector = site.domain.clone().address_vector(&AvAttr::default()).unwrap();
    let ends = [(); COUNT].map(|()| {
        let end = site.end(&site.info);
        end.endpoint.bind(Resource::AddressVector(vector.clone()), Bind::empty()).unwrap();
        end.endpoint.enable().unwrap();
        let peer = vector.insert(&end.endpoint.address().unwrap(), AvFlags::empty()).unwrap();
        (end, peer)
    });
    ends[1..].iter().for_each(|(end, peer)| exchange(site, &ends[0].0, (end, *peer), 1));
    ends
}

fn exchange(site: &Site, sender: &End, (receiver, peer): (&End, PeerId), len: usize) {
    let (payload, room) = (site.buffer(len, 9, Access::SEND), site.buffer(len, 0, Access::RECV));
    room.receive_on(&receiver.endpoint, 2);
    payload.send_on(sender, peer);
    assert_eq!(receiver.completion().unwrap().len, len);
    sender.completion().unwrap();
    assert!(room.bytes() == payload.bytes());
}

#[test]
fn a_long_message_is_read_by_the_device_unless_that_is_turned_off() {
    let Some(emulator) = Emulator::find() else { return };
    for_each("FI_EFA_USE_DEVICE_RDMA", &["1", "0"], |setting| {
        let (site, moved, is_used) = (site(), emulator.meter(), setting == "1");
        let idle = site.end(&site.info).endpoint;
        assert_eq!(idle.option(USE_DEVICE_RDMA), Ok(is_used.into()));
        assert_eq!(idle.option(EMULATED_READ), Ok((!is_used).into()));
        let refusal = idle.set_option(USE_DEVICE_RDMA, (!is_used).into()).unwrap_err();
        assert_eq!(refusal.errno(), Errno::EINVAL);

        let [(sender, _), (receiver, peer)] = linked(&site);
        exchange(&site, &sender, (&receiver, peer), LEN);
        assert_eq!(moved(), if is_used { LEN } else { 0 });
        assert!(sender.queue.read(&mut [MaybeUninit::uninit()], &mut []).unwrap().is_empty());
    });
}

#[test]
fn the_device_reads_and_writes_as_far_as_it_can() {
    let Some(emulator) = Emulator::find() else { return };
    for_each("WEFT_TEST_UNUSED", &["once"], |_| {
        let (site, moved) = (site(), emulator.meter());
        let can_write = !env::var("EFA_WITHOUT").unwrap().contains("write");
        assert!(site.info.domain.mr_mode.contains(MrMode::PROV_KEY | MrMode::VIRT_ADDR));
        let [(initiator, _), (_target, peer)] = linked(&site);
        assert_eq!(initiator.endpoint.option(EMULATED_WRITE), Ok((!can_write).into()));
        let (payload, target) = (site.buffer(LEN, 7, Access::WRITE), site.buffer(LEN, 0, REMOTE));
        let room = site.buffer(LEN, 0, Access::READ);

        let beyond =
            RemoteSegment { address: target.remote().address + LEN as u64, ..target.remote() };
        payload.start_write(&initiator, peer, beyond).unwrap();
        assert_eq!(initiator.completion().unwrap_err().errno(), Errno::EACCES);
        assert_eq!(moved(), 0);

        payload.start_write(&initiator, peer, target.remote()).unwrap();
        initiator.completion().unwrap();
        assert_eq!(moved(), if can_write { LEN } else { 0 });
        room.start_read(&initiator, peer, target.remote()).unwrap();
        initiator.completion().unwrap();
        assert_eq!(moved(), if can_write { 2 * LEN } else { LEN });
        assert!(room.bytes() == payload.bytes());
    });
}

#[test]
fn a_write_of_several_requests_lands_whole_or_not_at_all() {
    let Some(emulator) = Emulator::find() else { return };
    for_each("WEFT_TEST_UNUSED", &["once"], |_| {
        let (site, moved) = (site(), emulator.meter());
        let [(initiator, _), (_target, peer)] = linked(&site);
        let (payload, target) =
            (site.buffer(4 * LEN, 7, Access::WRITE), site.buffer(4 * LEN, 0, REMOTE));
        let shifted = RemoteSegment { address: target.remote().address + 1, ..target.remote() };
        payload.start_write(&initiator, peer, shifted).unwrap();
        assert_eq!(initiator.completion().unwrap_err().errno(), Errno::EACCES);
        assert!(target.bytes() == vec![0; 4 * LEN]);

        payload.start_write(&initiator, peer, target.remote()).unwrap();
        initiator.completion().unwrap();
        assert!(target.bytes() == payload.bytes());
        assert_eq!(moved(), 4 * LEN);
    });
}

#[test]
fn a_silent_peer_holds_up_no_other() {
    let Some(emulator) = Emulator::find() else { return };
    for_each("WEFT_TEST_UNUSED", &["once"], |_| {
        const COUNT: usize = 600;
        let (site, moved) = (site(), emulator.meter());
        let [(initiator, _), (silent, to_silent), (other, to_other)] = linked(&site);
        let payload = site.buffer(64, 7, Access::WRITE | Access::SEND);
        let [late, prompt] = [(); 2].map(|()| site.buffer(64, 0, REMOTE));
        let address = silent.endpoint.address().unwrap();
        emulator.set("emulator/timeout_ms", 60_000);
        emulator.set("emulator/silent_pair", u16::from_ne_bytes([address[16], address[17]]));

        // Each is more than the send queue holds.
        for _ in 0..COUNT {
            payload.start_write(&initiator, to_silent, late.remote()).unwrap();
        }
        (0..COUNT).for_each(|_| payload.send_on(&initiator, to_silent));
        for _ in 0..COUNT {
            payload.start_write(&initiator, to_other, prompt.remote()).unwrap();
            initiator.completion().unwrap();
        }
        exchange(&site, &initiator, (&other, to_other), LEN);
        assert_eq!((moved(), late.bytes()), (COUNT * 64 + LEN, vec![0; 64]));

        assert!(emulator.get("emulator/outstanding") > 0);
        emulator.set("emulator/timeout_ms", 0);
        // Only the answers may have been lost, so the writes fail and are not repeated.
        for _ in 0..2 * COUNT {
            let error = initiator.completion().unwrap_err();
            assert!(error.to_string().contains("has stopped answering"), "{error}");
        }
        assert_eq!(late.bytes(), [0; 64]);
        emulator.set("emulator/silent_pair", -1);
        payload.start_write(&initiator, to_silent, late.remote()).unwrap();
        // The new link also tells of the gap.
        assert!((0..3).any(|_| initiator.completion().is_ok()));
        assert_eq!(late.bytes(), payload.bytes());
    });
}

#[test]
fn the_contract_holds() {
    let Some(_) = Emulator::find() else { return };
    let info = site().info;
    let network = weft_efa::network(&info).unwrap();
    Contract::new(|| network.open(&info).unwrap())
        .with_direct_transfers()
        .with_regions(&*network)
        .with_admission()
        .check();
}
