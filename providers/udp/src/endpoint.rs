//! The application's handle on an endpoint: checks each call, and keeps alive what is bound.

use std::io::IoSlice;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::slice;
use std::sync::{Arc, Mutex, PoisonError};

use weft_api::{
    Address, AddressFormat, Bind, Caps, Context, Endpoint, EndpointOption, Errno, Event, Flags,
    Group, Info, Message, PeerId, Resource, Result, Segment, Token, downcast, ip, layer_options,
};
use weft_domain::{Core, Events, Id, Resources, State, Worker};

use crate::endpoint_set::UdpEndpoints;
use crate::group::{self, Membership};
use crate::send_batch::PendingSend;
use crate::state::{EndpointState, Posted};
use crate::{QUEUE_SIZE, SEGMENT_LIMIT, socket};

/// What a bare payload cannot carry, or an unreliable endpoint cannot know.
const UNSUPPORTED: Flags = Flags::TAGGED
    .union(Flags::REMOTE_CQ_DATA)
    .union(Flags::MULTI_RECV)
    .union(Flags::PEEK)
    .union(Flags::CLAIM)
    .union(Flags::DISCARD)
    .union(Flags::TRIGGER);

pub struct UdpEndpoint {
    worker: Worker<UdpEndpoints>,
    id: Id,
    longest: usize,
    bound: Mutex<Vec<Resource>>,
}

impl UdpEndpoint {
    pub fn open(core: &Arc<Core<UdpEndpoints>>, info: &Info) -> Result<Self> {
        let address = match (&info.src_addr, info.addr_format) {
            (Some(address), _) => parse(address)?,
            (None, AddressFormat::SOCKADDR_IN6) => (Ipv6Addr::UNSPECIFIED, 0).into(),
            (None, _) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        };
        let state = EndpointState::new(info, address)?;
        let (worker, id) =
            core.worker(|it| it.endpoints.all.insert(it.resources.new_id(), state))?;
        let longest = match info.endpoint.max_msg_size {
            0 => crate::longest_payload(info),
            size => size,
        };
        Ok(Self { worker, id, longest, bound: Mutex::default() })
    }

    #[inline]
    fn with<T>(&self, action: impl FnOnce(&mut EndpointState, &mut Resources) -> T) -> T {
        let State { endpoints, resources, .. } = &mut *self.worker.lock();
        action(&mut endpoints.all[self.id], resources)
    }

    #[inline]
    fn in_state<T>(
        &self,
        enabled: bool,
        action: impl FnOnce(&mut EndpointState, &mut Resources) -> Result<T>,
    ) -> Result<T> {
        self.with(|state, resources| {
            check_state(state, enabled).and_then(|()| action(state, resources))
        })
    }

    fn attach(&self, resource: Resource, flags: Bind) -> Result<()> {
        let (queue, counter) = match resource {
            Resource::CompletionQueue(queue) => {
                let queue = self.worker.core().own_queue(queue)?;
                self.worker.join(queue.worker());
                (Some(queue.id()), None)
            }
            Resource::Counter(counter) => {
                let counter = self.worker.core().own_counter(counter)?;
                self.worker.join(counter.worker());
                (None, Some(counter.id()))
            }
            Resource::AddressVector(vector) => {
                let vector = self.worker.core().own_address_vector(vector)?;
                let table = self.worker.bind_addresses(&vector);
                return self.in_state(false, |state, _| match state.table {
                    Some(_) => Err(Errno::EINVAL.because("an address vector is already bound")),
                    None => {
                        state.table = Some(table);
                        Ok(())
                    }
                });
            }
            Resource::EventQueue(queue) => return downcast::<Events>(queue).map(drop),
            _ => {
                return Err(Errno::ENOSYS.because("udp has no shared contexts"));
            }
        };
        self.in_state(false, |state, _| {
            let sides = [(Bind::SEND, &mut state.transmit), (Bind::RECV, &mut state.receive)];
            for (_, side) in sides.into_iter().filter(|(side, _)| flags.contains(*side)) {
                if side.queue.and(queue).is_some() || side.counter.and(counter).is_some() {
                    return Err(Errno::EINVAL.because("that direction is already bound"));
                }
                side.selective |= queue.is_some() && flags.contains(Bind::SELECTIVE_COMPLETION);
                (side.queue, side.counter) = (side.queue.or(queue), side.counter.or(counter));
            }
            Ok(())
        })
    }

    fn events(&self) -> Result<Arc<Events>> {
        let bound = self.bound.lock().unwrap_or_else(PoisonError::into_inner);
        let queue = bound.iter().find_map(|resource| match resource {
            Resource::EventQueue(queue) => Some(queue.clone()),
            _ => None,
        });
        downcast(queue.ok_or_else(|| Errno::ENOEQ.because("a join needs an event queue"))?)
    }
}

#[inline]
fn check_state(state: &EndpointState, enabled: bool) -> Result<()> {
    match (state.enabled, enabled) {
        (true, false) => Err(Errno::EOPBADSTATE.because("the endpoint is already enabled")),
        (false, true) => Err(Errno::EOPBADSTATE.because("the endpoint is not enabled")),
        _ => Ok(()),
    }
}

fn parse(address: &[u8]) -> Result<SocketAddr> {
    Address::parse_socket(address).ok_or_else(|| Errno::EINVAL.because("not an IP socket address"))
}

#[inline]
fn checked<'a>(message: &Message<'a>) -> Result<&'a [Segment]> {
    if message.flags.intersects(UNSUPPORTED) {
        let flags = message.flags & UNSUPPORTED;
        return Err(Errno::EBADFLAGS.because(format!("udp does not support {flags:?}")));
    }
    match message.buffers.segments {
        segments if segments.len() <= SEGMENT_LIMIT => Ok(segments),
        _ => Err(Errno::EINVAL.because(format!("udp takes at most {SEGMENT_LIMIT} segments"))),
    }
}

/// The directions that capabilities allow: both, unless they name one.
fn directions(caps: Caps) -> Flags {
    match (caps.contains(Caps::SEND), caps.contains(Caps::RECV)) {
        (true, false) => Flags::SEND,
        (false, true) => Flags::RECV,
        _ => Flags::SEND | Flags::RECV,
    }
}

impl Endpoint for UdpEndpoint {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        // Kept even if only one direction takes it.
        self.bound.lock().unwrap_or_else(PoisonError::into_inner).push(resource.clone());
        self.attach(resource, flags)
    }

    fn enable(&self) -> Result<()> {
        self.with(|state, _| {
            if state.table.is_none() {
                return Err(Errno::ENOAV.because("the endpoint has no address vector"));
            }
            for (direction, side) in [(Flags::SEND, &state.transmit), (Flags::RECV, &state.receive)]
            {
                if directions(state.caps).contains(direction) && !side.is_bound() {
                    return Err(Errno::ENOCQ.because(format!("nothing reports {direction:?}")));
                }
            }
            state.enabled = true;
            Ok(())
        })?;
        self.worker.lock().endpoints.note_socket(self.id);
        Ok(())
    }

    fn address(&self) -> Result<Address> {
        Ok(ip::advertised(self.with(|state, _| state.bound)).into())
    }

    fn set_address(&self, address: &[u8]) -> Result<()> {
        let address = parse(address)?;
        self.in_state(false, |state, _| {
            if address != state.bound {
                state.socket = socket::bind(address, false)?;
                state.bound = state.socket.calls().local_addr()?.as_socket().unwrap_or(address);
            }
            Ok(())
        })
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        // The kernel reports twice what it grants, the rest being for its own overhead.
        self.with(|state, _| match option {
            EndpointOption::MAX_MSG_SIZE | EndpointOption::INJECT_MSG_SIZE => Ok(self.longest),
            EndpointOption::SEND_BUF_SIZE => Ok(state.socket.calls().send_buffer_size()? / 2),
            EndpointOption::RECV_BUF_SIZE => Ok(state.socket.calls().recv_buffer_size()? / 2),
            _ => Err(Errno::ENOPROTOOPT.into()),
        })
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        let bytes = value.min(i32::MAX as usize);
        self.with(|state, resources| match option {
            layer_options::REPORT_UNREACHABLE if state.enabled => {
                Ok(state.socket.queue_errors(value != 0)?)
            }
            layer_options::NEVER_FRAGMENT if state.enabled => {
                Ok(state.socket.forbid_fragments(value != 0)?)
            }
            layer_options::WAKE_ON_ARRIVAL if state.enabled => {
                state.set_wakes_on_arrival(resources, value != 0)
            }
            EndpointOption::SEND_BUF_SIZE => {
                Ok(state.socket.calls().set_send_buffer_size(bytes)?)
            }
            EndpointOption::RECV_BUF_SIZE => {
                Ok(state.socket.calls().set_recv_buffer_size(bytes)?)
            }
            _ => Err(Errno::ENOPROTOOPT.into()),
        })
    }

    fn cancel(&self, context: Context) -> Result<()> {
        self.with(|state, resources| state.cancel(resources, context))
    }

    fn room(&self) -> Result<(usize, usize)> {
        self.in_state(true, |state, _| Ok((QUEUE_SIZE, state.receive_limit - state.posted.len())))
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        let (segments, len) = (checked(message)?, message.buffers.total());
        if len > self.longest {
            let longest = self.longest;
            return Err(Errno::EMSGSIZE.because(format!("{len} bytes; the limit is {longest}")));
        }
        let mut parts = [IoSlice::new(&[]); SEGMENT_LIMIT];
        for (part, segment) in parts.iter_mut().zip(segments).filter(|(_, s)| s.len > 0) {
            // SAFETY: the caller promises that the segment is readable during the call.
            *part = IoSlice::new(unsafe { slice::from_raw_parts(segment.base, segment.len) });
        }
        let send = PendingSend { context: message.context, flags: message.flags, len };
        let State { endpoints, resources } = &mut *self.worker.lock();
        let state = &mut endpoints.all[self.id];
        check_state(state, true)?;
        let sent = state.send(resources, message.peer, &parts[..segments.len()], send);
        endpoints.note_send(self.id);
        sent
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        let given = checked(message)?;
        let mut segments = [Segment::default(); SEGMENT_LIMIT];
        segments[..given.len()].copy_from_slice(given);
        let posted = Posted { segments, context: message.context, flags: message.flags };
        // SAFETY: the caller's promise is passed on; dropping the endpoint drops its state.
        self.in_state(true, |state, resources| unsafe { state.post(resources, posted) })
    }

    fn join_multicast(
        self: Arc<Self>,
        address: &[u8],
        flags: Flags,
        token: Token,
    ) -> Result<Arc<dyn Group>> {
        let (address, events) = (parse(address)?, self.events()?);
        let index = self.with(|state, resources| {
            let (allowed, asked) = (directions(state.caps), flags & (Flags::SEND | Flags::RECV));
            if !allowed.contains(asked) {
                return Err(Errno::EINVAL.because("the endpoint lacks that direction"));
            }
            let flags = if asked.is_empty() { allowed } else { asked };
            let member = Membership::join(&state.socket, state.bound, address, flags)?;
            state.set_watched(resources, false)?;
            Ok(state.groups.insert(member))
        })?;
        let member = Arc::new(Member { endpoint: self.clone(), index });
        self.with(|state, resources| state.set_watched(resources, true))?;
        self.worker.lock().endpoints.note_socket(self.id);
        events.push(Event::Joined { source: token });
        Ok(member)
    }
}

impl Drop for UdpEndpoint {
    fn drop(&mut self) {
        let Some(mut worker) = self.worker.lock_to_close() else { return };
        let State { endpoints, resources, .. } = &mut *worker;
        let mut state = endpoints.all.remove(self.id).expect("it is removed once");
        state.flush(resources);
        // Only watching can fail.
        let _ = state.set_watched(resources, false);
    }
}

struct Member {
    endpoint: Arc<UdpEndpoint>,
    index: usize,
}

impl Group for Member {
    fn address(&self) -> PeerId {
        group::peer(self.index)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.endpoint.with(|state, resources| {
            let member = state.groups.remove(self.index);
            if let Some(socket) = member.socket() {
                resources.unwatch(socket.as_fd());
            }
            member.leave(&state.socket);
        });
    }
}
