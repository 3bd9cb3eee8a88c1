//! The application's side of receiving: posting, peeking, claiming and cancelling.

use weft_api::{Context, Errno, Flags, Message, PeerId, Result};
use weft_domain::Resources;

use crate::deliver::entry_for;
use crate::engine::{Engine, View};
use crate::inbox::{InboxId, Receive, Unmatched};
use crate::limits::POSTED;
use crate::matching::{Label, NO_SOURCE, Pattern};
use crate::memory::Buffer;
use crate::port::{Receiver, Scope};
use crate::routes::unknown_peer;
use crate::wire::Frame;

impl Engine {
    /// Posts a receive into `buffer`, which stands for the message's own buffers.
    #[inline(always)]
    pub fn receive(
        &mut self,
        resources: &mut Resources,
        view: &View,
        message: &Message<'_>,
        buffer: Buffer,
    ) -> Result<()> {
        let Some(inbox_id) = view.inbox else {
            return Err(Errno::EOPNOTSUPP.because("this context has no receive queue of its own"));
        };
        let inbox = &mut self.common.inboxes[inbox_id];
        let Message { context, flags, peer, .. } = *message;
        let tagged = flags.contains(Flags::TAGGED);
        let source = match inbox.table {
            Some(table) if peer != PeerId::ANY && view.directed[usize::from(tagged)] => {
                resources[table].entry(peer).ok_or_else(|| unknown_peer(peer))?
            }
            _ => NO_SOURCE,
        };
        let (tag, ignore) = if tagged { (message.tag, message.ignore) } else { (0, 0) };
        let pattern = Pattern { label: Label { tag, source }, ignore };
        let receive =
            Receive { buffer, context, flags, owner: view.owner, used: 0, filling: 0, open: true };
        if flags.intersects(Flags::PEEK | Flags::CLAIM | Flags::DISCARD) {
            return self.inspect(resources, inbox_id, receive, pattern);
        }
        if inbox.receive_count() >= POSTED {
            return Err(Errno::EAGAIN.into());
        }
        let slot = inbox.post(receive, pattern);
        if !inbox.waiting[usize::from(tagged)].is_empty() {
            self.serve_waiting(resources, inbox_id, slot, tagged, pattern);
        }
        Ok(())
    }

    /// Gives a receive that was just posted the waiting messages that it accepts.
    #[inline(never)]
    fn serve_waiting(
        &mut self,
        resources: &mut Resources,
        inbox_id: InboxId,
        slot: u32,
        tagged: bool,
        pattern: Pattern,
    ) {
        loop {
            let inbox = &mut self.common.inboxes[inbox_id];
            if !inbox.receives.get(slot as usize).is_some_and(|receive| receive.open) {
                return;
            }
            let Some(found) = inbox.find(resources, tagged, pattern) else { return };
            self.with_message(resources, inbox_id, found, |scope, receiver| {
                let len = scope.common.inboxes[inbox_id].messages[found as usize].envelope.len;
                if scope.has_room(receiver, slot, len) {
                    scope.common.inboxes[inbox_id].waiting[usize::from(tagged)].remove(found);
                    scope.consume(receiver, found, slot);
                }
            });
        }
    }

    /// Acts in the scope of the endpoint on which a waiting message arrived.
    pub fn with_message(
        &mut self,
        resources: &mut Resources,
        inbox: InboxId,
        message: u32,
        act: impl FnOnce(&mut Scope<'_>, Receiver),
    ) {
        let Unmatched { origin, envelope, .. } =
            &self.common.inboxes[inbox].messages[message as usize];
        let (port, context) = (origin.port, envelope.context);
        let (mut scope, _) = self.ports[port].split(&mut self.common, resources);
        let receiver = *scope
            .station
            .receiver(context)
            .expect("a message waits only in a context that exists");
        act(&mut scope, receiver);
        self.settle(resources, port);
    }

    /// `FI_PEEK`, `FI_CLAIM` and `FI_DISCARD`.
    #[cold]
    fn inspect(
        &mut self,
        resources: &mut Resources,
        inbox_id: InboxId,
        mut receive: Receive,
        pattern: Pattern,
    ) -> Result<()> {
        let Receive { flags, context, .. } = receive;
        let [peek, claim, discard] =
            [Flags::PEEK, Flags::CLAIM, Flags::DISCARD].map(|flag| flags.contains(flag));
        let tagged = flags.contains(Flags::TAGGED);
        if !peek && !claim {
            return Err(Errno::EBADFLAGS.because("FI_DISCARD needs FI_PEEK or FI_CLAIM"));
        }
        if peek {
            self.poll_ports(resources);
        }
        let inbox = &mut self.common.inboxes[inbox_id];
        let found = if !peek {
            inbox
                .claimed
                .remove(&context)
                .ok_or_else(|| Errno::EINVAL.because("no message was claimed with this context"))?
        } else if claim && !discard && inbox.claimed.contains_key(&context) {
            return Err(Errno::EINVAL.because("this context already holds a claimed message"));
        } else if let Some(found) = inbox.find(resources, tagged, pattern) {
            if claim || discard {
                inbox.waiting[usize::from(tagged)].remove(found);
            }
            if claim && !discard {
                inbox.claimed.insert(context, found);
            }
            found
        } else {
            let mut report = receive.report(inbox.reporter);
            report.counter = None;
            let entry = weft_api::Completion { tag: pattern.label.tag, ..report.entry() };
            report.fail_with(resources, weft_api::Failure::new(entry, Errno::ENOMSG));
            return Ok(());
        };
        receive.flags.remove(Flags::MULTI_RECV);
        self.with_message(resources, inbox_id, found, |scope, receiver| {
            if peek || discard {
                scope.describe(receiver, found, &receive);
            }
            if discard {
                scope.discard(receiver, found);
            } else if !peek {
                let slot = scope.common.inboxes[inbox_id].post(receive, pattern);
                scope.consume(receiver, found, slot);
            }
        });
        Ok(())
    }

    pub fn cancel_receive(
        &mut self,
        resources: &mut Resources,
        inbox: InboxId,
        context: Context,
    ) -> bool {
        let inbox = &mut self.common.inboxes[inbox];
        inbox.index_lines();
        let found =
            inbox.receives.iter().find(|(_, receive)| receive.open && receive.context == context);
        let Some((slot, _)) = found else { return false };
        inbox.withdraw(resources, slot as u32, inbox.reporter, Some(Errno::ECANCELED.into()));
        true
    }
}

/// These take a message that has left the waiting list, or only look at one.
impl Scope<'_> {
    fn consume(&mut self, receiver: Receiver, message: u32, receive: u32) {
        let message = self.common.inboxes[receiver.inbox].messages.remove(message as usize);
        self.unkeep(&message);
        let delivery = self.assign(receiver, receive, message.envelope, message.origin);
        self.deliver(delivery, message.announced, message.bytes);
    }

    fn discard(&mut self, receiver: Receiver, message: u32) {
        let message = self.common.inboxes[receiver.inbox].messages.remove(message as usize);
        self.unkeep(&message);
        if let (Some(send), Some(id)) = (message.announced, self.live_link(&message.origin)) {
            self.reply(id, Frame::Done { send, error: None });
        }
        self.common.pool.give(message.bytes);
    }

    /// The entry is the answer, so it is written even under selective completion.
    fn describe(&mut self, receiver: Receiver, message: u32, peek: &Receive) {
        let Unmatched { envelope, origin, .. } =
            &self.common.inboxes[receiver.inbox].messages[message as usize];
        let mut report = peek.report(receiver.reporter);
        (report.writes_entry, report.counter) = (true, None);
        let source = self.reported_source(self.present_source(origin));
        report.succeed_with(self.resources, entry_for(&report, envelope, 0, envelope.len), source);
    }
}
