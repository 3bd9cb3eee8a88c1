//! efa's options, and its use of the device's reads.

use std::mem::MaybeUninit;

use weft_api::{Access, AvAttr, AvFlags, Bind, EndpointOption, EndpointType, Errno, Resource};

use crate::harness::{Site, for_each};

const EMULATED_WRITE: EndpointOption = EndpointOption((-(0xEFA << 16) + 2) as u32);
const USE_DEVICE_RDMA: EndpointOption = EndpointOption(EMULATED_WRITE.0 + 2);

#[test]
fn a_long_message_is_read_by_the_device_unless_that_is_turned_off() {
    for_each("FI_EFA_USE_DEVICE_RDMA", &["1", "0"], |setting| {
        let (site, reads) =
            (Site::open(weft_efa::provider(), EndpointType::RDM).unwrap(), setting == "1");
        let vector = site.domain.clone().address_vector(&AvAttr::default()).unwrap();
        let [sender, receiver] = [(); 2].map(|()| site.end(&site.info));
        for end in [&sender, &receiver] {
            assert_eq!(end.endpoint.option(EMULATED_WRITE), Ok(1));
            assert_eq!(end.endpoint.option(USE_DEVICE_RDMA), Ok(reads.into()));
            assert_eq!(
                end.endpoint.set_option(USE_DEVICE_RDMA, (!reads).into()).unwrap_err().errno(),
                Errno::EINVAL
            );
            end.endpoint.bind(Resource::AddressVector(vector.clone()), Bind::empty()).unwrap();
            end.endpoint.enable().unwrap();
        }
        let peer = vector.insert(&receiver.endpoint.address().unwrap(), AvFlags::empty()).unwrap();
        let (payload, room) =
            (site.buffer(2 << 20, 9, Access::SEND), site.buffer(2 << 20, 0, Access::RECV));

        let mut before = weft_memory::statistics();
        for round in 0..3 {
            // The first message opens the link, and is streamed.
            if round == 1 {
                before = weft_memory::statistics();
            }
            room.receive_on(&receiver.endpoint, 2);
            payload.send_on(&sender, peer);
            assert_eq!(receiver.completion().unwrap().len, 2 << 20);
            sender.completion().unwrap();
        }
        assert!(room.bytes() == payload.bytes());
        assert!(sender.queue.read(&mut [MaybeUninit::uninit()], &mut []).unwrap().is_empty());
        let after = weft_memory::statistics();
        let registered = if reads { 2 } else { 0 };
        assert_eq!(
            (after.misses - before.misses, after.hits - before.hits),
            (registered, registered)
        );
    });
}
