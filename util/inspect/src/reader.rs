//! One connection to the responder. Nothing here waits for it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use weft_runtime::CloseOnFork;

use crate::request::Request;
use crate::{Record, Survey};

/// How long a reader may neither send nor read.
const PATIENCE: Duration = Duration::from_secs(10);
/// Between two steps, so that the application gets its lock and its core.
const BREATH: Duration = Duration::from_micros(200);

pub struct Reader {
    socket: CloseOnFork,
    request: Request,
    /// The steps that are left, once the request is whole.
    survey: Option<Survey>,
    /// What is left of the last step.
    output: VecDeque<u8>,
    last_moved: Instant,
    due: Instant,
}

impl Reader {
    pub fn new(socket: CloseOnFork, now: Instant) -> Self {
        let (request, output) = (Request::NONE, VecDeque::new());
        Self { socket, request, survey: None, output, last_moved: now, due: now }
    }

    pub fn last_moved(&self) -> Instant {
        self.last_moved
    }

    /// Takes one step if that is due. Returns when the next is, or `None` when it is over.
    pub fn serve(&mut self, now: Instant, begin: impl FnOnce() -> Survey) -> Option<Instant> {
        if now < self.due {
            return Some(self.due);
        }
        let outcome = match self.request {
            Request::Partial(_) => self.read(),
            Request::Whole => self.write(begin),
            Request::Wrong => return None,
        };
        match outcome {
            Ok(0) => return None,
            Ok(_) => self.last_moved = now,
            Err(Errno::AGAIN | Errno::INTR) if now - self.last_moved < PATIENCE => {}
            Err(_) => return None,
        }
        // The socket is not watched, so a reader cannot have the thread run more often than this.
        self.due = Instant::now() + BREATH.max((now - self.last_moved) / 4);
        Some(self.due)
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn read(&mut self) -> rustix::io::Result<usize> {
        let mut room = [0; 64];
        let (len, _) = recv(self.socket(), &mut room, RecvFlags::DONTWAIT)?;
        self.request = self.request.and(&room[..len]);
        Ok(len)
    }

    fn write(&mut self, begin: impl FnOnce() -> Survey) -> rustix::io::Result<usize> {
        if self.output.is_empty() {
            let whole = || Box::new(begin().chain([vec![Record::End]])) as Survey;
            let Some(records) = self.survey.get_or_insert_with(whole).next() else { return Ok(0) };
            for record in records {
                serde_json::to_writer(&mut self.output, &record).expect("records are plain data");
                self.output.push_back(b'\n');
            }
        }
        if self.output.is_empty() {
            // A step without records still shows the reader that we live.
            self.output.push_back(b'\n');
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let len = send(self.socket(), self.output.as_slices().0, flags)?;
        Ok(self.output.drain(..len).len())
    }
}
