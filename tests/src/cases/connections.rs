//! Connected endpoints: requests, answers and endings. Rank 0 listens.

use crate::harness::node::{ENDPOINT, LISTENER};
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(data_travels_with_request_and_answer, Msg),
        case!(a_receive_may_precede_enabling, Msg),
        case!(a_rejection_carries_data, Msg),
        case!(nobody_listens, Msg, ranks: 1),
        case!(a_shutdown_follows_the_last_message, Msg),
        case!(a_dead_peer_is_a_shutdown, Msg, mortal: true),
        case!(one_listener_serves_many, Msg, ranks: 5),
        case!(the_application_writes_events, Msg, ranks: 1),
    ]
}

fn request(job: &Job, events: &Arc<dyn EventQueue>) -> (Info, Vec<u8>) {
    events.wait(Some(job.options.patience)).expect("no request woke the listener");
    match job.event(events) {
        Ok(Event::Request { source: LISTENER, info, data }) => (*info, data),
        other => panic!("{other:?}"),
    }
}

fn data_travels_with_request_and_answer(job: &Job) {
    let wish = Wish::new(Caps::MSG);
    let mut node = if job.rank == 0 {
        let listener = job.listen(&wish);
        let most = listener.endpoint.option(EndpointOption::CM_DATA_SIZE).unwrap();
        job.tell(1, &listener.endpoint.address().unwrap());
        let (info, data) = request(job, &listener.events);
        assert_eq!(data[..most], pattern(1, most));
        let node = job.build(&wish, info, Some(listener.fabric)).unwrap();
        node.endpoint.accept(&pattern(0, most)).unwrap();
        assert!(matches!(node.event(), Ok(Event::Connected { source: ENDPOINT, .. })));
        node
    } else {
        let node = job.alone(wish);
        let most = node.endpoint.option(EndpointOption::CM_DATA_SIZE).unwrap();
        node.endpoint.connect(&job.hear(0), &pattern(1, most)).unwrap();
        node.events.as_ref().unwrap().wait(Some(job.options.patience)).unwrap();
        let Ok(Event::Connected { source: ENDPOINT, data }) = node.event() else { panic!() };
        assert_eq!(data[..most], pattern(0, most));
        node
    };
    (node.peers, node.lingers) = (vec![PeerId::ANY; 2], true);
    assert_eq!(node.swap(&node.address())[job.other()], node.endpoint.peer_address().unwrap()[..]);
    node.greet(job.other());
}

fn a_receive_may_precede_enabling(job: &Job) {
    let wish = Wish::new(Caps::MSG);
    if job.rank == 0 {
        let listener = job.listen(&wish);
        job.tell(1, &listener.endpoint.address().unwrap());
        let info = request(job, &listener.events).0;
        let node = job.build(&wish, info, Some(listener.fabric)).unwrap();
        node.endpoint.accept(&[]).unwrap();
        node.event().unwrap();
        node.any().give(0, 8);
        node.hear(1);
    } else {
        let node = job.alone(wish);
        let endpoint = node.domain.clone().endpoint(&node.info, ENDPOINT).unwrap();
        endpoint
            .bind(Resource::CompletionQueue(node.queue.clone()), Bind::SEND | Bind::RECV)
            .unwrap();
        endpoint.bind(Resource::EventQueue(node.events.clone().unwrap()), Bind::empty()).unwrap();
        let room = node.buffer(8);
        let receive = node.any().via(&endpoint).recv(&room);
        endpoint.connect(&job.hear(0), &[]).unwrap();
        node.event().unwrap();
        node.done(receive);
        room.holds(0);
        job.tell(0, &[]);
    }
}

fn a_rejection_carries_data(job: &Job) {
    let wish = Wish::new(Caps::MSG);
    if job.rank == 0 {
        let listener = job.listen(&wish);
        job.tell(1, &listener.endpoint.address().unwrap());
        let Some(Handle::Request(first)) = request(job, &listener.events).0.handle else {
            panic!()
        };
        listener.endpoint.reject(first, b"go away").unwrap();
        drop(request(job, &listener.events));
        job.hear(1);
    } else {
        let address = job.hear(0);
        for data in [&b"go away"[..], b""] {
            let node = job.alone(wish.clone());
            node.endpoint.connect(&address, &[]).unwrap();
            let failure = node.event().unwrap_err();
            assert_eq!((failure.source, failure.error.errno()), (ENDPOINT, Errno::ECONNREFUSED));
            assert!(failure.data.starts_with(data));
        }
        job.tell(0, &[]);
    }
}

fn nobody_listens(job: &Job) {
    let wish = Wish::new(Caps::MSG);
    let address = job.listen(&wish).endpoint.address().unwrap();
    let node = job.alone(wish);
    let error = match node.endpoint.connect(&address, &[]) {
        Ok(()) => node.event().unwrap_err().error,
        Err(error) => error,
    };
    assert_eq!(error.errno(), Errno::ECONNREFUSED, "{error}");
    assert_ne!(refusal(node.any().try_inject(&[])), Errno::EAGAIN);
}

fn a_shutdown_follows_the_last_message(job: &Job) {
    let mut node = job.open(Caps::MSG);
    node.lingers = false;
    let buffers = [(); 2].map(|()| node.buffer(1000));
    let [first, second] = buffers.each_ref().map(|buffer| node.any().recv(buffer));
    node.barrier();
    if job.rank == 0 {
        node.to(1).give(1, 1000);
        node.endpoint.shutdown().unwrap();
        node.hear(1);
    } else {
        node.done(first);
        buffers[0].holds(1);
        assert_eq!(node.event(), Ok(Event::Shutdown { source: ENDPOINT }));
        assert!(node.outcome(second).is_err());
        if let Ok(send) = node.to(0).try_send(&buffers[0]) {
            node.failed(send);
        }
        job.tell(0, &[]);
    }
    drop(node);
}

fn a_dead_peer_is_a_shutdown(job: &Job) {
    let mut node = job.open(Caps::MSG);
    node.lingers = false;
    node.greet(job.other());
    node.barrier();
    if job.rank == 1 {
        job.die();
    }
    node.events.as_ref().unwrap().wait(Some(job.options.patience)).unwrap();
    assert_eq!(node.event(), Ok(Event::Shutdown { source: ENDPOINT }));
}

fn one_listener_serves_many(job: &Job) {
    let wish = Wish::new(Caps::MSG);
    if job.rank > 0 {
        let node = job.alone(wish);
        let buffer = node.buffer(5000);
        node.endpoint.enable().unwrap();
        let receive = node.any().recv(&buffer);
        node.endpoint.connect(&job.hear(0), &[job.rank as u8]).unwrap();
        node.event().unwrap();
        assert_eq!(node.done(receive).len, 5000);
        buffer.holds(job.rank);
        return node.barrier();
    }
    let listener = job.listen(&wish);
    job.others().for_each(|rank| job.tell(rank, &listener.endpoint.address().unwrap()));
    let requests: Vec<_> = job.others().map(|_| request(job, &listener.events)).collect();
    let serve = |(info, data): (Info, Vec<u8>)| {
        let node = job.build(&wish, info, Some(listener.fabric.clone())).unwrap();
        node.endpoint.accept(&[]).unwrap();
        node.event().unwrap();
        node.any().give(data[0].into(), 5000);
        node
    };
    let _served: Vec<Node> = requests.into_iter().rev().map(serve).collect();
    job.barrier();
}

fn the_application_writes_events(job: &Job) {
    let events = job.listen(&Wish::new(Caps::MSG)).events;
    assert_eq!(refusal(events.wait(Some(millis(5)))), Errno::ETIMEDOUT);
    events.try_wait().and(events.write(77, b"note")).unwrap();
    assert_eq!(refusal(events.try_wait()), Errno::EAGAIN);
    let note = Some(Event::Other { kind: 77, bytes: b"note".to_vec() });
    assert_eq!(
        [true, false, false].map(|peek| events.read(peek).unwrap()),
        [note.clone(), note, None]
    );
}
