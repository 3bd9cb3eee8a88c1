//! The listener of `FI_EP_MSG`, which runs on the service thread.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use weft_api::{
    Address, ConnectionRequest, EndpointOption, Errno, Event, EventQueue, Handle, Info,
    PassiveEndpoint, Result, Token, downcast, ip,
};
use weft_auth::Key;
use weft_domain::Events;
use weft_runtime::service::{self, Task, TaskHandle};

use crate::acceptor::{Accepted, Acceptor};
use crate::binding::{bind_listener, source_of};
use crate::handshake::Credentials;
use crate::handshake_socket::HandshakeSocket;
use crate::poller::{EMPTY_BATCH, Poller, Source};
use crate::socket::Socket;
use crate::wire::{self, DATA_LIMIT, Greeting};

/// A caller that waits for the application's answer.
#[derive(Debug)]
pub struct Request {
    pub local: SocketAddr,
    pub credentials: Credentials,
    from: SocketAddr,
    socket: Mutex<Option<HandshakeSocket>>,
}

impl ConnectionRequest for Request {}

impl Request {
    fn answer(&self, greeting: &Greeting) -> Result<Socket> {
        let socket = self.socket.lock().unwrap_or_else(PoisonError::into_inner).take();
        let socket =
            socket.ok_or_else(|| Errno::EINVAL.because("the request has been answered"))?;
        // If the caller has left, an accepting endpoint reads that from the socket.
        let _ = socket.send(greeting);
        Ok(socket.into_inner())
    }

    pub fn accept(&self, data: &[u8]) -> Result<(Socket, SocketAddr)> {
        Ok((self.answer(&Greeting::Accept(wire::clip(data)))?, self.from))
    }

    fn reject(&self, data: &[u8]) -> Result<()> {
        self.answer(&Greeting::Reject(wire::clip(data))).map(drop)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let _ = self.reject(&[]);
    }
}

/// The application's handle. Dropping it frees the port at once, even during a run of the task.
pub struct Passive(Arc<Listener>);

struct Listener {
    info: Info,
    token: Token,
    state: Mutex<Option<State>>,
}

struct State {
    /// Present once it listens.
    task: Option<TaskHandle>,
    acceptor: Acceptor,
    poller: Poller,
    backlog: i32,
    events: Option<Arc<Events>>,
}

impl Passive {
    pub fn new(info: &Info, token: Token) -> Result<Self> {
        let keys = [&info.endpoint.auth_key, &info.domain.auth_key];
        let key = Key::choose(keys[usize::from(keys[0].0.is_empty())])?;
        let acceptor = Acceptor::new(bind_listener(source_of(info)?)?, true, key);
        let poller = Poller::new()?;
        let state = State { task: None, acceptor, poller, backlog: i32::MAX, events: None };
        let mut info = info.clone();
        info.handle = None;
        Ok(Self(Arc::new(Listener { info, token, state: Mutex::new(Some(state)) })))
    }

    fn with<T>(&self, action: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        action(self.0.state().as_mut().ok_or(Errno::EOPBADSTATE)?)
    }

    fn before_listening(&self, action: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        self.with(|state| match state.task {
            None => action(state),
            Some(_) => Err(Errno::EOPBADSTATE.because("the endpoint already listens")),
        })
    }
}

impl Drop for Passive {
    fn drop(&mut self) {
        *self.0.state() = None;
    }
}

impl PassiveEndpoint for Passive {
    fn bind(&self, queue: Arc<dyn EventQueue>) -> Result<()> {
        self.before_listening(|state| {
            state.events = Some(downcast(queue)?);
            Ok(())
        })
    }

    fn listen(&self) -> Result<()> {
        self.before_listening(|state| {
            if state.events.is_none() {
                return Err(Errno::ENOEQ.because("a listener needs an event queue"));
            }
            let task = service::register(Arc::downgrade(&self.0) as Weak<Listener>)?;
            task.watch(state.poller.upkeep.as_fd())?;
            state.acceptor.listen(state.backlog, &state.poller)?;
            state.task = Some(task);
            Ok(())
        })
    }

    fn set_backlog(&self, backlog: usize) -> Result<()> {
        self.with(|state| {
            state.backlog = backlog.try_into().unwrap_or(i32::MAX);
            if state.task.is_some() {
                state.acceptor.listener().listen(state.backlog)?;
            }
            Ok(())
        })
    }

    fn reject(&self, request: Arc<dyn ConnectionRequest>, data: &[u8]) -> Result<()> {
        downcast::<Request>(request)?.reject(data)
    }

    fn address(&self) -> Result<Address> {
        self.with(|state| Ok(ip::advertised(state.acceptor.listener().local()?).into()))
    }

    fn set_address(&self, address: &[u8]) -> Result<()> {
        let address = Address::parse_socket(address)
            .ok_or_else(|| Errno::EINVAL.because("the address is not an IP socket address"))?;
        self.before_listening(|state| {
            state.acceptor.replace_listener(bind_listener(address)?);
            Ok(())
        })
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        match option {
            EndpointOption::CM_DATA_SIZE => Ok(DATA_LIMIT),
            _ => Err(Errno::ENOPROTOOPT.into()),
        }
    }
}

impl Listener {
    fn state(&self) -> MutexGuard<'_, Option<State>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn event_for(&self, caller: Accepted) -> Option<Event> {
        let Accepted { socket, from, credentials, .. } = caller.welcome().then_some(caller)?;
        let (local, data) = (socket.inner().local().ok()?, credentials.hello.data.clone());
        let mut info = Box::new(self.info.clone());
        info.src_addr = Some(local.into());
        info.dest_addr = Some(from.into());
        let request = Request { local, credentials, from, socket: Mutex::new(Some(socket)) };
        info.handle = Some(Handle::Request(Arc::new(request)));
        Some(Event::Request { source: self.token, info, data })
    }
}

impl Task for Listener {
    fn run(&self, now: Instant, _prompted: bool) -> Option<Instant> {
        let mut state = self.state();
        let State { acceptor, poller, events, .. } = state.as_mut()?;
        let mut accepted = Vec::new();
        for event in poller.upkeep.ready(&mut { EMPTY_BATCH }) {
            acceptor.handle(Source::of(event), poller, &mut accepted);
        }
        acceptor.tick(now, poller);
        for event in accepted.into_iter().filter_map(|caller| self.event_for(caller)) {
            events.as_ref()?.push(event);
        }
        acceptor.deadline()
    }
}
