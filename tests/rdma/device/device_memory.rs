//! The device's direct access to a GPU's memory, on the stand-ins for CUDA and a peer-memory driver.

use weft_api::{
    AvAttr, AvFlags, Bind, Buffers, Caps, Context, EndpointType, MemoryKind, Message, PeerId,
    Resource,
};
use weft_hmem::{DeviceBuffer, Placement};
use weft_memory::statistics;

use crate::harness::{Site, for_each};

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
