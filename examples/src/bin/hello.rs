//! Run `hello server` and `hello client`, in either order.

use weft::{Buffer, Peer, Query};

fn main() -> weft::Result<()> {
    let is_server = std::env::args().any(|word| word == "server");
    let (ours, theirs) = if is_server { (7471, 7472) } else { (7472, 7471) };

    let endpoint = Query::new().provider("tcp").local("127.0.0.1", ours).open()?;
    let peer = endpoint.resolve("127.0.0.1", theirs)?;

    // Both operations are under way at once. Each owns its buffer until `wait` hands it back.
    let receive = endpoint.recv(Peer::ANY, Buffer::zeroed(64));
    let send = endpoint.send(peer, format!("hello from port {ours}"));

    let message = receive.wait()?;
    println!("{}", String::from_utf8_lossy(&message.buffer));
    send.wait()?;
    Ok(())
}
