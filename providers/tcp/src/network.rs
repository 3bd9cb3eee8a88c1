//! tcp's fabric and domain, as the engine sees them.

use std::sync::Arc;

use weft_api::{
    Addressing, EndpointType, Errno, Handle, Info, PassiveEndpoint, Result, Token, downcast, ip,
};
use weft_auth::Key;
use weft_connect::{PeerTimeout, Policy, Provider};
use weft_transport::{Network, Transport, TransportFabric};

use crate::acceptor::Acceptor;
use crate::binding::{bind_listener, source_of};
use crate::call::Identity;
use crate::connector::Origin;
use crate::passive::{Passive, Request};
use crate::socket::Socket;
use crate::transport::Tcp;

/// Opens tcp transports.
#[derive(Clone, Copy, Debug)]
pub struct TcpFabric;

impl TransportFabric for TcpFabric {
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(TcpNetwork { addressing: ip::ScopedAddressing::new(info) }))
    }

    fn passive_endpoint(&self, info: &Info, token: Token) -> Result<Arc<dyn PassiveEndpoint>> {
        Ok(Arc::new(Passive::new(info, token)?))
    }
}

struct TcpNetwork {
    addressing: ip::ScopedAddressing,
}

impl Network for TcpNetwork {
    fn addressing(&self) -> Arc<dyn Addressing> {
        Arc::new(self.addressing)
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        Ok(Box::new(open(info, PeerTimeout::of(info))?))
    }
}

pub fn open(info: &Info, timeout: PeerTimeout) -> Result<Tcp> {
    let key = Key::choose(&info.endpoint.auth_key)?;
    let calling_from = |address| -> Result<_> {
        let socket = Socket::bound(address)?;
        Ok((socket.local()?, Origin::Socket(socket)))
    };
    let (bound, origin) = match &info.handle {
        _ if info.endpoint.kind != EndpointType::MSG => {
            let listener = bind_listener(source_of(info)?)?;
            (
                listener.local()?,
                Origin::Acceptor(Acceptor::new(listener, false, key.clone()).into()),
            )
        }
        Some(Handle::Request(request)) => {
            let request = downcast::<Request>(request.clone())?;
            if key.as_ref().is_some_and(|key| !request.credentials.proves(key)) {
                let reason =
                    "the caller has not proved this endpoint's key; the listener needs it too";
                return Err(Errno::EKEYREJECTED.because(reason));
            }
            (request.local, Origin::Request(request))
        }
        Some(Handle::Listener(listener)) => {
            calling_from(listener.address()?.to_socket().ok_or(Errno::EINVAL)?)?
        }
        _ => calling_from(source_of(info)?)?,
    };
    let policy = Policy { provider: Provider::Tcp, timeout };
    Tcp::new(Identity { bound, address: ip::advertised(bound), key, policy }, origin)
}
