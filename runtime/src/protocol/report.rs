//! What an endpoint shows of itself: counts for each peer, and what it is waiting for.

use std::fmt::Write;

use super::arrival::Body;
use super::envelope::{Context, Lane, Pattern};
use super::{CollectiveTag, Core, Job, ReceiveKind, receive, send};
use crate::peer::PeerId;
use crate::{PeerStats, error};

/// The most kinds of operation, and of message, that a report lists.
const LISTED: usize = 16;

/// An operation that has not finished, for as long as it has not.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Unfinished(Job);

/// One line of a report.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Item {
    what: &'static str,
    pattern: Pattern,
    why: &'static str,
}

#[derive(Default)]
struct List {
    items: Vec<(Item, usize)>,
    others: usize,
}

impl List {
    fn add(&mut self, what: &'static str, pattern: Pattern, why: &'static str) {
        let item = Item { what, pattern, why };
        if let Some((_, count)) = self.items.iter_mut().find(|(listed, _)| *listed == item) {
            *count += 1;
        } else if self.items.len() < LISTED {
            self.items.push((item, 1));
        } else {
            self.others += 1;
        }
    }
}

impl Core {
    pub fn stats(&self, peer: PeerId) -> PeerStats {
        let Some(link) = self.links.get(peer) else { return PeerStats::default() };
        let held = link.lanes.iter().map(|lane| lane.ledger.held());
        PeerStats {
            transport: self.transport_kind(peer),
            queued_sends: link.lanes.iter().map(|lane| lane.queue.len()).sum(),
            unacknowledged_sends: link.announced,
            unexpected_messages: held.clone().map(|held| held.messages).sum(),
            unexpected_bytes: held.map(|held| held.bytes).sum(),
            ..link.stats
        }
    }

    pub fn unfinished(&self) -> impl Iterator<Item = Unfinished> + use<> {
        let receives = self.receives.select(|r| r.stage.is_open() && r.role != ReceiveKind::Claim);
        let sends = self.sends.select(|send| !matches!(send.stage, send::Stage::Done(_)));
        let accesses = self.accesses.select(|access| access.awaited > 0 || access.stalled);
        (receives.into_iter().map(Job::Receive))
            .chain(sends.into_iter().map(Job::Send))
            .chain(accesses.into_iter().map(Job::Access))
            .map(Unfinished)
    }

    /// What this endpoint is waiting for, and what has arrived that nothing has asked for.
    pub fn hang_report(&self) -> String {
        let (mut waiting, mut unasked) = (List::default(), List::default());
        for Unfinished(job) in self.unfinished() {
            self.list(job, &mut waiting);
        }
        for (_, message) in self.messages.iter().filter(|(_, message)| message.receive.is_none()) {
            let is_long = matches!(message.body, Body::Announced(_));
            let why = if is_long { ", whose sender is waiting" } else { "" };
            unasked.add("a message from", message.envelope.pattern(0), why);
        }
        let mut report = match self.connections {
            None => format!("rank {}", self.me.0),
            Some(_) if self.is_listener() => "this listener".to_owned(),
            Some(_) => "this client".to_owned(),
        };
        self.print(&mut report, " is waiting for:", &waiting);
        if !unasked.items.is_empty() {
            self.print(&mut report, "\nIt holds, and nothing has asked for:", &unasked);
        }
        report
    }

    fn list(&self, job: Job, list: &mut List) {
        match job {
            Job::Receive(key) => match (&self.receives[key].stage, self.receives[key].pattern) {
                (&receive::Stage::Matched(slot), _) => {
                    let pattern = self.messages[slot].envelope.pattern(0);
                    list.add("a message from", pattern, ", which has begun (both sides must poll)");
                }
                (_, pattern) => list.add("a message from", pattern, ""),
            },
            Job::Send(key) => {
                let send::Send { parcel, stage, .. } = &self.sends[key];
                let (context, link) = (parcel.label.context, &self.links[parcel.peer.index()]);
                let why = match stage {
                    send::Stage::Queued if !link.is_made() => ", which waits for the link",
                    send::Stage::Queued if link.full => ", which waits for it to poll",
                    send::Stage::Queued => ", which waits for it to receive earlier messages",
                    _ => ", which it has not received",
                };
                let (source, tag) = (Some(parcel.peer), Some(parcel.label.tag));
                list.add("a send to", Pattern { context, source, tag }, why);
            }
            Job::Access(key) => {
                let source = Some(self.accesses[key].peer);
                let pattern = Pattern { context: Context::WORLD, source, tag: Some(0) };
                list.add(ACCESS, pattern, "");
            }
        }
    }

    fn print(&self, report: &mut String, heading: &str, list: &List) {
        report.push_str(heading);
        for &(Item { what, pattern: Pattern { context, source, tag }, why }, count) in &list.items {
            let who = source.map_or_else(
                || if self.is_job() { "any rank" } else { "any peer" }.to_owned(),
                |peer| error::name(self.number_of(peer), self.address_of(peer)),
            );
            let tagged = tag.map_or(" with any tag".to_owned(), |tag| format!(" with tag {tag}"));
            let how = match context.lane() {
                _ if what == ACCESS => String::new(),
                Lane::User if context == Context::WORLD => tagged,
                Lane::User => format!("{tagged}, on a communicator other than the world"),
                Lane::Internal => {
                    format!(" in `{}`", CollectiveTag::of_tag(tag.unwrap_or(0)).name())
                }
                Lane::Notifications => format!("{tagged}, as the notification of a put"),
            };
            let times = if count > 1 { format!(" ({count} times)") } else { String::new() };
            _ = write!(report, "\n  {what} {who}{how}{why}{times}");
        }
        if list.items.is_empty() {
            report.push_str(" nothing");
        } else if list.others > 0 {
            _ = write!(report, "\n  and {} more", list.others);
        }
    }
}

const ACCESS: &str = "a one-sided operation or a lock at";
