use weft::{Buffer, Caps, Connecting, Errno, Listener, Query};

use crate::{PATIENCE, done, outcome, query};

fn asking(data: &[u8]) -> (Listener, Connecting) {
    let listener = query("tcp", Caps::MSG).listen().unwrap();
    let port = listener.address().unwrap().to_socket().unwrap().port();
    (listener, Query::new().provider(" TCP ").remote("127.0.0.1", port).connect(data))
}

#[test]
fn a_connection_carries_greetings_and_messages_until_one_side_leaves() {
    let (mut listener, connecting) = asking(b"may I?");
    let request = listener.wait_for(PATIENCE).unwrap().unwrap();
    assert_eq!(request.data(), b"may I?");
    let (server, client) = (request.accept(b"do").wait().unwrap(), connecting.wait().unwrap());
    assert_eq!((server.data(), client.data()), (&b"may I?"[..], &b"do"[..]));

    let receives = [(); 2].map(|()| server.recv(Buffer::zeroed(16)));
    done(client.send("last words"));
    drop(client);
    let [first, second] = receives.map(outcome);
    assert_eq!(&*first.unwrap().buffer, b"last words");
    assert_eq!(second.unwrap_err().errno(), Errno::ECONNRESET);
    outcome(server.recv(Buffer::zeroed(16))).unwrap_err();
    outcome(server.send("anyone?")).unwrap_err();
}

#[test]
fn a_rejection_brings_its_data() {
    let (mut listener, connecting) = asking(b"");
    listener.wait_for(PATIENCE).unwrap().unwrap().reject(b"full").unwrap();
    let error = connecting.wait().unwrap_err();
    assert_eq!(error.errno(), Errno::ECONNREFUSED);
    assert_eq!(&*error.into_buffer().unwrap(), b"full");
}

#[test]
fn a_dropped_request_is_rejected() {
    let (mut listener, mut connecting) = asking(b"");
    drop(listener.wait_for(PATIENCE).unwrap().unwrap());
    assert!(connecting.ends_within(PATIENCE));
    connecting.wait().unwrap_err();
}
