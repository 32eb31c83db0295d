//! The text of a hang report: what an endpoint is waiting for, and what it holds that nothing has asked for.

use std::fmt::Write;

use super::group::{Group, Member};
use super::link::{Links, Role};
use super::wire::{CollectiveTag, Envelope, Lane, Pattern, Wildcards};
use crate::call_tag::CallTag;
use crate::peer::PeerId;

/// The most distinct lines in each list.
const MAX_LINES: usize = 16;

/// What one line of a report is about. The text says why it has not finished, and may be empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pending {
    Message(Pattern, &'static str),
    /// The envelope's source is the peer that it goes to.
    Send(Envelope, &'static str),
    Access(PeerId),
    DroppedList(PeerId),
    /// The call, the communicator's rank 0, and the rank that has yet to answer.
    Agreement(&'static str, Member, PeerId),
}

/// What a report needs to name peers and communicators.
pub(crate) struct Names<'a> {
    pub links: &'a Links,
    /// The communicator in which a rank has this context, unless this rank has dropped it.
    pub group_of: &'a dyn Fn(Member) -> Option<&'a Group>,
}

impl Pending {
    /// Whether it is what an idle server or client of calls waits for.
    pub fn is_idle_wait(&self, links: &Links) -> bool {
        links.role() != Role::Rank
            && matches!(self, Self::Message(pattern, _) if CallTag::are_always_awaited(pattern.tags))
    }
}

pub(crate) fn hang_report(
    names @ &Names { links, .. }: &Names<'_>,
    awaited: impl Iterator<Item = Pending>,
    unexpected: impl Iterator<Item = Pending>,
) -> String {
    let me = match links.role() {
        Role::Rank => format!("rank {}", links.me().0),
        Role::Listener => "this listener".to_owned(),
        Role::Client => "this client".to_owned(),
    };
    let (awaited, unexpected) = (list(names, awaited), list(names, unexpected));
    let mut report = format!("{me} is waiting for:{}", awaited.as_deref().unwrap_or(" nothing"));
    if let Some(unexpected) = unexpected {
        _ = write!(report, "\nIt holds, and nothing has asked for:{unexpected}");
    }
    report
}

/// Returns `None` if there are no items.
fn list(names: &Names<'_>, items: impl Iterator<Item = Pending>) -> Option<String> {
    let (mut lines, mut others) = (Vec::<(Pending, usize)>::new(), 0);
    for item in items {
        if let Some((_, count)) = lines.iter_mut().find(|(listed, _)| *listed == item) {
            *count += 1;
        } else if lines.len() < MAX_LINES {
            lines.push((item, 1));
        } else {
            others += 1;
        }
    }
    let mut text = String::new();
    for (item, count) in lines {
        let times = if count > 1 { format!(" ({count} times)") } else { String::new() };
        _ = write!(text, "\n  {}{times}", describe(names, item));
    }
    if others > 0 {
        _ = write!(text, "\n  and {others} more");
    }
    Some(text).filter(|text| !text.is_empty())
}

fn describe(&Names { links, group_of }: &Names<'_>, item: Pending) -> String {
    let on = |member| group_of(member).map(|group| format!(" on {group}")).unwrap_or_default();
    let (what, receiver, Pattern { context, source, tags }, why) = match item {
        Pending::Message(pattern, why) => ("a message from", links.me(), pattern, why),
        Pending::Send(envelope, why) => {
            ("a send to", envelope.source, envelope.pattern(Wildcards::NONE), why)
        }
        Pending::Agreement(call, first, peer) => {
            return format!("{} in `{call}`{}", links.name(&[peer]), on(first));
        }
        Pending::Access(peer) => {
            return format!("a one-sided operation or a lock at {}", links.name(&[peer]));
        }
        Pending::DroppedList(peer) => {
            let who = links.name(&[peer]);
            return format!(
                "a list of pages at {who} that was dropped, and that later lists wait for"
            );
        }
    };
    let anyone = if links.role() == Role::Rank { "any rank" } else { "any peer" };
    let who = source.map_or(anyone.to_owned(), |peer| links.name(&[peer]));
    let tagged = format!("with {tags}");
    let member = Member { peer: receiver, context };
    let how = match context.lane() {
        Lane::User if links.role() != Role::Rank => CallTag::describe(tags).unwrap_or(tagged),
        Lane::User => tagged + &on(member),
        Lane::Collectives => {
            let tag = CollectiveTag::of_tag(tags.bits);
            let root = tag.root().map(|root| format!(" with root {root}")).unwrap_or_default();
            format!("in `{}`{root}{}", tag.name(), on(member))
        }
        Lane::Notifications => format!("{tagged}, as the notification of a put"),
    };
    format!("{what} {who} {how}{why}")
}
