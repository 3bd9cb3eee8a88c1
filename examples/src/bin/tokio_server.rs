//! A server with a task for each connection, which answers each message in capitals.
//!
//! ```text
//! tokio_server
//! tokio_server WORD...
//! ```
//!
//! With words, it is a client that sends each of them. Weft does not depend on tokio: the same
//! futures run on any executor.

use weft::{Buffer, Errno, Query, Request};

const HOST: &str = "127.0.0.1";
const PORT: u16 = 7474;

async fn converse(request: Request) -> weft::Result<()> {
    // A task may move between threads, so its connection must allow that.
    let connection = request.accept(&[]).await?.into_shared();
    let mut buffer = Buffer::zeroed(4096);
    loop {
        buffer = match connection.recv(buffer).await {
            Err(error) if error.errno() == Errno::ECONNRESET => return Ok(()),
            message => message?.buffer,
        };
        buffer.make_ascii_uppercase();
        buffer = connection.send(buffer).await?;
    }
}

#[tokio::main]
async fn main() -> weft::Result<()> {
    let tcp = Query::new().provider("tcp");
    let words: Vec<_> = std::env::args().skip(1).collect();
    if words.is_empty() {
        let mut listener = tcp.local(HOST, PORT).listen()?;
        println!("listening on port {PORT}");
        loop {
            let request = listener.request().await?;
            tokio::spawn(async {
                converse(request).await.inspect_err(|error| eprintln!("{error}"))
            });
        }
    }

    let connection = tcp.remote(HOST, PORT).connect(&[]).await?;
    for word in words {
        let (_, answer) =
            tokio::try_join!(connection.send(word), connection.recv(Buffer::zeroed(4096)))?;
        println!("{}", String::from_utf8_lossy(&answer.buffer));
    }
    Ok(())
}
