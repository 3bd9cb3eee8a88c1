//! One endpoint's membership of a group, whose operations it plays one at a time.

use std::collections::VecDeque;

use weft_api::{Buffers, Context, Errno, Error, Event, EventFailure, Flags, Message, PeerId};
use weft_domain::{QueueId, Resources};

use super::plan::Bytes;
use super::running::{End, Next, Running};
use crate::completion::{
    Bindings, COLLECTIVE_CONTEXT, CompletionRules, EndpointId, RxBinding, RxId, TxId,
};
use crate::endpoint::{EndpointSet, EndpointState};
use crate::message::{Label, Pattern};
use crate::post;

/// From one operation's tag to the next. Joins of the same members count up by one.
const TAG_STEP: u64 = 1 << 32;
/// Word of a failure to a member that may be dead, which no operation waits to get through.
pub const UNAWAITED: Context = Context(usize::MAX);

pub struct Group {
    /// Posts to the collective context, and reports to that context's queue.
    bindings: Bindings,
    members: Vec<PeerId>,
    rank: usize,
    /// That of the present operation.
    tag: u64,
    /// The endpoint's count of closed links when it joined.
    closed: u64,
    operations: VecDeque<Running>,
    /// Whether the application has let go of it.
    left: bool,
}

impl Group {
    pub fn new(
        (state, RxBinding { rx, reporter, .. }): (&EndpointState, RxBinding),
        (members, rank): (&[PeerId], usize),
        tag: u64,
    ) -> Self {
        let bindings = Bindings {
            endpoint: state.id(),
            rx: Some(rx),
            send: reporter,
            read: reporter,
            write: reporter,
            rules: CompletionRules::Endpoint,
            directed: [true; 2],
            context: COLLECTIVE_CONTEXT,
        };
        let (members, closed) = (members.to_vec(), state.routes.closed());
        Self { bindings, members, rank, tag, closed, operations: VecDeque::new(), left: false }
    }

    pub fn endpoint(&self) -> EndpointId {
        self.bindings.endpoint
    }

    /// Where its transfers complete, with those of the endpoint's other groups.
    pub fn queue(&self) -> QueueId {
        self.bindings.send.queue.expect("the collective context has a queue")
    }

    /// The members, and our place among them.
    pub fn members(&self) -> (&[PeerId], usize) {
        (&self.members, self.rank)
    }

    pub fn operations(&self) -> usize {
        self.operations.len()
    }

    pub fn push(&mut self, operation: Running) {
        self.operations.push_back(operation);
    }

    pub fn disown(&mut self, tx: TxId) {
        self.operations.iter_mut().for_each(|running| running.disown(tx));
    }

    pub fn leave(&mut self) {
        self.left = true;
    }

    pub fn has_left(&self) -> bool {
        self.left
    }

    pub fn transfer_ended(&mut self, error: Option<Error>) {
        let running = &mut self.operations[0];
        running.transfer_ended();
        error.into_iter().for_each(|error| running.fail(error));
    }

    /// Takes the next step, if it can. Its transfers are posted with `context`.
    pub fn step(
        &mut self,
        set: &mut EndpointSet,
        resources: &mut Resources,
        context: Context,
    ) -> bool {
        match self.operations.front_mut().map(Running::next) {
            None | Some(Next::Wait) => false,
            Some(Next::Transfer { rank, bytes, receives }) => {
                self.post(set, resources, context, (rank, bytes, receives))
            }
            Some(Next::End) => {
                self.end_operation(&set[self.endpoint()].state, resources);
                true
            }
        }
    }

    /// Returns false if there is no room for the transfer yet.
    fn post(
        &mut self,
        set: &mut EndpointSet,
        resources: &mut Resources,
        context: Context,
        (rank, bytes, receives): (usize, Bytes, bool),
    ) -> bool {
        let cut_off = self.is_cut_off(set, resources, rank, receives);
        let running = &mut self.operations[0];
        if cut_off {
            let cause = "the link to a member has ended since the group was joined";
            running.fail(Errno::ECONNRESET.because(cause));
        }
        let (buffer, context) = (running.buffer(bytes), if cut_off { UNAWAITED } else { context });
        let message = Message::new(Buffers::default(), self.members[rank], context);
        let mut message = Message { tag: self.tag, flags: Flags::TAGGED, ..message };
        let posted = if !receives {
            if let Some(error) = running.error() {
                message.flags |= Flags::REMOTE_CQ_DATA;
                message.data = error.errno().raw() as u64;
            }
            post::send(set, resources, &self.bindings, &message, &buffer)
        } else if cut_off {
            Ok(())
        } else {
            // With a link to the member, its death fails the receive.
            let (mut endpoint, transport) = set.borrow(resources, self.bindings.endpoint);
            (endpoint.route(transport, message.peer))
                .and_then(|_| post::receive(set, resources, &self.bindings, &message, buffer))
        };
        match posted {
            Err(error) if !cut_off && error.errno() == Errno::EAGAIN => return false,
            Err(error) => {
                running.fail(error);
                running.transfer_posted(false);
            }
            Ok(()) => running.transfer_posted(!cut_off),
        }
        true
    }

    /// Whether a message from that member, or else to it, may have been lost with a link.
    fn is_cut_off(
        &self,
        set: &mut EndpointSet,
        resources: &Resources,
        rank: usize,
        from: bool,
    ) -> bool {
        let state = &set[self.endpoint()].state;
        let source = state.rx.table().and_then(|table| resources[table].entry(self.members[rank]));
        let Some(source) = source else { return false };
        let losses = state.routes.losses(source);
        if !from {
            return losses.to > self.closed;
        }
        // What has not come by now never will.
        let pattern = Pattern { label: Label { tag: self.tag, source }, ignore: 0 };
        let has_come =
            |rx: RxId| set.worker.rx_contexts[rx].find(resources, true, pattern).is_some();
        losses.from > self.closed && !self.bindings.rx.is_some_and(has_come)
    }

    fn end_operation(&mut self, state: &EndpointState, resources: &mut Resources) {
        let Some(running) = self.operations.pop_front() else { return };
        self.tag = self.tag.wrapping_add(TAG_STEP);
        match running.end() {
            (End::Completion(report), Ok(len)) => report.succeed(resources, len),
            (End::Completion(report), Err(error)) => report.fail(resources, error),
            (End::Join(_), _) if self.left => {}
            (End::Join(source), outcome) => state.push_event(|_| match outcome {
                Ok(_) => Ok(Event::Joined { source }),
                Err(error) => Err(EventFailure::new(source, error, Vec::new())),
            }),
        }
    }
}
