//! The socket that readers call, and its task on the service thread.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use socket2::{Domain, Socket, Type};
use weft_api::{Result, settings};
use weft_runtime::service::{self, Task, TaskHandle};
use weft_runtime::{CloseOnFork, PerProcess, peer_credentials};

use crate::reader::Reader;
use crate::{Record, SocketName};

/// Readers that are served at once. One more replaces the one that has been still for longest.
const READERS: usize = 8;
/// Calls that wait for a process that is stopped.
const BACKLOG: i32 = 128;
/// After a turn of accepting, so that a flood of calls costs next to nothing.
const REST: Duration = Duration::from_millis(10);

/// The steps of a description. Each is short, and none waits for a lock.
pub type Survey = Box<dyn Iterator<Item = Vec<Record>> + Send>;

/// Something that readers are told of.
pub trait Source: Send + Sync + 'static {
    /// Begins a description. That must not keep the source alive, since a reader can be slow.
    fn survey(self: Arc<Self>) -> Survey;
}

/// Keeps the socket open. It closes with the last of these.
pub struct Publication(#[expect(dead_code, reason = "it is there to be dropped")] Arc<Responder>);

/// Tells readers of a source for as long as that lives. A failure is only logged: the job matters
/// more than the view of it.
pub fn publish(source: Weak<dyn Source>) -> Option<Publication> {
    if !settings::INSPECT.get() {
        return None;
    }
    let responder = Responder::current()
        .inspect_err(|error| tracing::info!("fi_top will not see this process: {error}"))
        .ok()?;
    let mut sources = locked(&responder.sources);
    sources.retain(|known| known.strong_count() > 0);
    sources.push(source);
    drop(sources);
    Some(Publication(responder))
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Responder {
    listener: CloseOnFork,
    sources: Mutex<Vec<Weak<dyn Source>>>,
    /// Only the service thread takes it.
    callers: Mutex<Callers>,
    task: OnceLock<TaskHandle>,
}

#[derive(Default)]
struct Callers {
    readers: Vec<Reader>,
    /// Until when the listener is not watched.
    rests_until: Option<Instant>,
}

impl Responder {
    fn current() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Weak<Responder>>> = PerProcess::new();
        let mut current = locked(CURRENT.get());
        match current.upgrade() {
            Some(responder) => Ok(responder),
            None => Self::open().inspect(|responder| *current = Arc::downgrade(responder)),
        }
    }

    fn open() -> Result<Arc<Self>> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        socket.bind(&SocketName::next().address()?)?;
        socket.listen(BACKLOG)?;
        let (sources, callers, task) = Default::default();
        let this =
            Arc::new(Self { listener: OwnedFd::from(socket).into(), sources, callers, task });
        let task = service::register(Arc::<Self>::downgrade(&this))?;
        this.task.get_or_init(|| task).watch(this.listener.as_fd())?;
        Ok(this)
    }

    fn accept(&self, readers: &mut Vec<Reader>, now: Instant) {
        for _ in 0..2 * READERS {
            let socket = match accept_with(&self.listener, SocketFlags::CLOEXEC) {
                Ok(socket) => CloseOnFork::from(socket),
                Err(Errno::CONNABORTED) => continue,
                Err(_) => return,
            };
            let ours = rustix::process::geteuid().as_raw();
            if peer_credentials(socket.as_fd()).is_ok_and(|it| it.uid == ours || it.uid == 0) {
                readers.push(Reader::new(socket, now));
                readers.sort_by_key(|reader| std::cmp::Reverse(reader.last_moved()));
                readers.truncate(READERS);
            }
        }
    }

    fn survey(&self) -> Survey {
        let sources = locked(&self.sources).clone().into_iter();
        Box::new(sources.filter_map(|source| source.upgrade()).flat_map(Source::survey))
    }
}

impl Task for Responder {
    fn run(&self, now: Instant, prompted: bool) -> Option<Instant> {
        let task = self.task.get()?;
        let Callers { readers, rests_until } = &mut *locked(&self.callers);
        if rests_until.take_if(|until| *until <= now).is_some() {
            *rests_until = task.watch(self.listener.as_fd()).err().map(|_| now + REST);
        } else if prompted && rests_until.is_none() {
            self.accept(readers, now);
            task.unwatch(self.listener.as_fd());
            *rests_until = Some(now + REST);
        }
        let mut next = *rests_until;
        readers.retain_mut(|reader| {
            let due = reader.serve(now, || self.survey());
            next = next.into_iter().chain(due).min();
            due.is_some()
        });
        next
    }
}
