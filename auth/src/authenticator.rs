//! The proof of the key in one round trip, for handshakes that have no room for more.
//!
//! ```text
//! connector                      acceptor
//! hello | payload | proof  ──▶                             against the challenge in the acceptor's address
//!                          ◀──   hello | payload | proof   against the nonce in the request
//! ```
//!
//! The acceptor's challenge never changes, so it remembers the nonce of each request and accepts none twice.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::key::{Key, Nonce, nonce};
use crate::proof::{Hello, Role};
use crate::{Parameters, Refusal, codec};

/// Makes and checks the requests and replies of one endpoint. Each is 50 bytes longer than its payload.
#[derive(Debug)]
pub struct Authenticator {
    parameters: Parameters,
    challenge: Nonce,
    /// The peers that have a key of their own.
    invitations: HashMap<u32, Key>,
    /// The nonces of the requests that have proved the endpoint's key.
    seen: HashSet<Nonce>,
}

/// One side's state of one handshake.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    /// The other side.
    pub peer: u32,
    role: Role,
    nonce: Nonce,
    /// What this side's proof must cover.
    challenge: Nonce,
}

impl Attempt {
    /// An attempt to connect to `peer`, whose address holds `challenge`.
    pub fn connect(peer: u32, challenge: Nonce) -> Self {
        Self { peer, role: Role::Connector, nonce: nonce(), challenge }
    }
}

impl Authenticator {
    /// An authenticator with a new challenge.
    pub fn new(parameters: Parameters) -> Self {
        Self { parameters, challenge: nonce(), invitations: HashMap::new(), seen: HashSet::new() }
    }

    /// What the endpoint must publish in its address. It is no secret.
    pub fn challenge(&self) -> &Nonce {
        &self.challenge
    }

    /// Has `peer` prove `key` in place of the endpoint's. The key must be new, and serve one link only.
    pub fn invite(&mut self, peer: u32, key: Key) {
        self.invitations.insert(peer, key);
    }

    /// Withdraws the invitation of `peer`, if it has one.
    pub fn revoke(&mut self, peer: u32) {
        self.invitations.remove(&peer);
    }

    /// This side's request or reply.
    pub fn sign(&self, attempt: &Attempt, payload: &impl Serialize) -> Vec<u8> {
        let mut message = self.parameters.encode_hello(attempt.peer, attempt.nonce);
        message.extend(codec::encode(payload));
        let transcript = attempt.role.transcript(&attempt.challenge, &message);
        message.extend(self.key_of(attempt.peer).mac(&transcript));
        message
    }

    /// Reads a request, which may be padded. Returns the attempt with which to [sign](Self::sign) the reply.
    ///
    /// # Errors
    /// Unless the request is new, is meant for this endpoint, and proves the key. A stranger's leaves no trace.
    pub fn check_request<P: DeserializeOwned>(
        &mut self,
        bytes: &[u8],
    ) -> Result<(Attempt, P), Refusal> {
        let (hello, payload) = self.verify(Role::Connector, &self.challenge, bytes)?;
        self.parameters.check_hello(&hello, None)?;
        let Hello { from: peer, nonce: challenge, .. } = hello;
        // An invitation's key ends with its link, which makes a recording useless. So `seen` does not grow with
        // clients.
        if !self.invitations.contains_key(&peer) && !self.seen.insert(challenge) {
            return Err(Refusal::Replay(peer));
        }
        Ok((Attempt { peer, role: Role::Acceptor, nonce: nonce(), challenge }, payload))
    }

    /// Reads the reply to this side's request, which may be padded.
    ///
    /// # Errors
    /// Unless the reply comes from the attempt's peer, and proves the key.
    pub fn check_reply<P: DeserializeOwned>(
        &self,
        attempt: &Attempt,
        bytes: &[u8],
    ) -> Result<P, Refusal> {
        let (hello, payload) = self.verify(Role::Acceptor, &attempt.nonce, bytes)?;
        self.parameters.check_hello(&hello, Some(attempt.peer)).map(|()| payload)
    }

    fn verify<P: DeserializeOwned>(
        &self,
        prover: Role,
        challenge: &Nonce,
        bytes: &[u8],
    ) -> Result<(Hello, P), Refusal> {
        let (hello, rest) = self.parameters.decode_hello(bytes)?;
        let (payload, rest) = codec::decode_prefix(rest)?;
        let proof = rest.first_chunk().ok_or(Refusal::Stranger)?;
        let transcript = prover.transcript(challenge, &bytes[..bytes.len() - rest.len()]);
        let is_proved = self.key_of(hello.from).verifies(&transcript, proof);
        if is_proved { Ok((hello, payload)) } else { Err(Refusal::Key) }
    }

    fn key_of(&self, peer: u32) -> Key {
        self.invitations.get(&peer).copied().unwrap_or(self.parameters.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: [u8; 16] = *b"sixteen byte key";

    fn parameters(me: u32) -> Parameters {
        Parameters { key: SECRET.into(), version: 3, purpose: *b"test", me }
    }

    fn request(from: Parameters, to: u32, challenge: Nonce) -> Vec<u8> {
        Authenticator::new(from).sign(&Attempt::connect(to, challenge), &7u8)
    }

    fn peer_of(acceptor: &mut Authenticator, request: &[u8]) -> Result<u32, Refusal> {
        acceptor.check_request::<u8>(request).map(|(attempt, _)| attempt.peer)
    }

    #[test]
    fn padded_request_and_reply_prove_the_key_once_without_holding_it() {
        let [mut acceptor, connector] = [0, 1].map(|me| Authenticator::new(parameters(me)));
        let [attempt, later] = [(); 2].map(|()| Attempt::connect(0, acceptor.challenge));
        let request = [connector.sign(&attempt, &7u8), vec![0; 9]].concat();
        let (accepted, payload) = acceptor.check_request::<u8>(&request).unwrap();
        let reply = acceptor.sign(&accepted, &(payload + 1));
        assert_eq!((reply.len(), connector.check_reply(&attempt, &reply)), (51, Ok(8u8)));
        assert!(!request.windows(16).chain(reply.windows(16)).any(|bytes| bytes == SECRET));

        assert_eq!(peer_of(&mut acceptor, &request), Err(Refusal::Replay(1)));
        assert_eq!(connector.check_reply::<u8>(&later, &reply), Err(Refusal::Key));
    }

    #[test]
    fn unfit_request_is_refused_with_its_reason() {
        let acceptor = &mut Authenticator::new(parameters(0));
        let (right, challenge) = (parameters(1), acceptor.challenge);
        for (from, to, challenge, refusal) in [
            (Parameters { key: Key::random(), ..right }, 0, challenge, Refusal::Key),
            (right, 0, [0; 16], Refusal::Key),
            (
                Parameters { version: 4, ..right },
                0,
                challenge,
                Refusal::Version { ours: 3, theirs: 4 },
            ),
            (Parameters { purpose: *b"else", ..right }, 0, challenge, Refusal::Purpose),
            (right, 2, challenge, Refusal::Name { wanted: 2, found: 0 }),
        ] {
            assert_eq!(peer_of(acceptor, &request(from, to, challenge)), Err(refusal));
        }
        assert!(acceptor.seen.is_empty());
    }

    #[test]
    fn cut_or_changed_request_is_refused() {
        let acceptor = &mut Authenticator::new(parameters(0));
        let sound = request(parameters(1), 0, acceptor.challenge);
        for at in 0..sound.len() {
            assert_eq!(peer_of(acceptor, &sound[..at]), Err(Refusal::Stranger));
            for bit in 0..8 {
                let changed = [&sound[..at], &[sound[at] ^ 1 << bit], &sound[at + 1..]].concat();
                let refusal = peer_of(acceptor, &changed).unwrap_err();
                assert!(at < 6 || refusal == Refusal::Key, "byte {at}");
            }
        }
    }

    #[test]
    fn request_does_not_pass_for_a_reply() {
        let (connector, attempt) =
            (Authenticator::new(parameters(1)), Attempt::connect(0, [0; 16]));
        let reflected = request(parameters(0), 1, attempt.nonce);
        assert_eq!(connector.check_reply::<u8>(&attempt, &reflected), Err(Refusal::Key));
    }

    #[test]
    fn invitation_replaces_the_key_until_it_is_revoked() {
        let (acceptor, key) = (&mut Authenticator::new(parameters(0)), Key::random());
        let invited = request(Parameters { key, ..parameters(1) }, 0, acceptor.challenge);
        let uninvited = request(parameters(1), 0, acceptor.challenge);
        acceptor.invite(1, key);
        assert_eq!(
            [&invited, &uninvited].map(|r| peer_of(acceptor, r)),
            [Ok(1), Err(Refusal::Key)]
        );
        acceptor.revoke(1);
        assert_eq!(
            [&invited, &uninvited].map(|r| peer_of(acceptor, r)),
            [Err(Refusal::Key), Ok(1)]
        );
    }
}
