//! The device's direct access to a GPU's memory, on the stand-ins for CUDA and a peer-memory driver.

use std::ffi::c_int;

use weft_api::{
    Access, AvAttr, AvFlags, Bind, Buffers, Caps, Context, EndpointType, Errno, Flags, MemoryKind,
    Message, PeerId, Resource,
};
use weft_hmem::{DeviceBuffer, Placement};
use weft_memory::statistics;

use crate::harness::{Site, for_each, stand_in};

const LEN: usize = 256 << 10;

#[test]
fn a_long_message_is_read_from_the_gpu_also_when_its_address_is_reused() {
    for_each("FI_HMEM_DISABLE_P2P", &["0", "1"], |disabled| {
        let providers = [weft_verbs::provider(), weft_rxm::provider()];
        let site = Site::offering(providers, EndpointType::RDM, Caps::MSG | Caps::HMEM).unwrap();
        let vector = site.domain.clone().address_vector(&AvAttr::default()).unwrap();
        let [sender, receiver] = [(); 2].map(|()| site.end(&site.info));
        for end in [&sender, &receiver] {
            end.endpoint.bind(Resource::AddressVector(vector.clone()), Bind::empty()).unwrap();
            end.endpoint.enable().unwrap();
        }
        let peer = vector.insert(&receiver.endpoint.address().unwrap(), AvFlags::empty()).unwrap();
        let allocate = || DeviceBuffer::new(Placement { kind: MemoryKind::CUDA, device: 0 }, LEN);
        let room = allocate().unwrap();
        let transfer = |payload: &mut DeviceBuffer, fill| {
            payload.write(0, &vec![fill; LEN]).unwrap();
            let (from, into) = ([payload.segment()], [room.segment()]);
            // SAFETY: both buffers outlive the completions.
            unsafe {
                let receive = Message::new(Buffers::new(&into), PeerId::ANY, Context(2));
                receiver.endpoint.recv(&receive).unwrap();
                sender.endpoint.send(&Message::new(Buffers::new(&from), peer, Context(1))).unwrap();
            }
            assert_eq!(receiver.completion().unwrap().len, LEN);
            sender.completion().unwrap();
            assert!(room.to_vec().unwrap() == vec![fill; LEN], "the bytes of an earlier message");
        };

        // The first message opens the link, and the second fills the caches.
        let mut payload = allocate().unwrap();
        (1..=2).for_each(|fill| transfer(&mut payload, fill));
        let (before, address) = (statistics(), payload.segment().base);
        transfer(&mut payload, 3);
        drop(payload);
        let mut payload = allocate().unwrap();
        assert_eq!(payload.segment().base, address);
        transfer(&mut payload, 4);

        let after = statistics();
        assert_eq!(
            [after.hits - before.hits, after.invalidations - before.invalidations],
            if disabled == "1" { [0, 0] } else { [3, 1] }
        );
    });
}

#[test]
fn mlx5_is_kept_from_copying_into_device_memory() {
    // SAFETY: that is its type.
    let count = unsafe { stand_in::<extern "C" fn() -> c_int>(c"mlx5_stand_in_unscattered_pairs") };
    let Some(count) = count else { return };
    for_each("WEFT_TEST_UNUSED", &["once"], |_| {
        Site::verbs().connection(None);
        assert_eq!(count(), 0);
        let caps = Caps::MSG | Caps::HMEM;
        Site::offering([weft_verbs::provider()], EndpointType::MSG, caps).unwrap().connection(None);
        assert_eq!(count(), 2);
    });
}

#[test]
fn beside_device_memory_only_what_is_known_to_be_the_hosts_is_inlined() {
    let caps = Caps::MSG | Caps::HMEM;
    let site = Site::offering([weft_verbs::provider()], EndpointType::MSG, caps).unwrap();
    let (sender, receiver) = site.connection(None);
    let refusal = sender.endpoint.inject(b"where?", PeerId::ANY, 0, 0, Flags::empty());
    assert_eq!(refusal.unwrap_err().errno(), Errno::EMSGSIZE);

    // The device would refuse this key, but does not look at that of an inlined buffer.
    let [payload, room, elsewhere] = [4, 0, 0].map(|fill| site.buffer(8, fill, Access::RECV));
    room.receive_on(&receiver.endpoint, 2);
    // SAFETY: the buffer outlives the completion.
    let sent = elsewhere.with(|buffers| unsafe {
        let buffers = Buffers { segments: &[payload.segment], ..buffers };
        sender.endpoint.send(&Message::new(buffers, PeerId::ANY, Context(1)))
    });
    sent.and_then(|()| sender.completion()).and_then(|_| receiver.completion()).unwrap();
    assert_eq!(room.bytes(), [4; 8]);
}
