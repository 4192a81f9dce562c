//! RocketMQ's plain accounts file, `plain_acl.yml`.
//!
//! Invariant: nothing in a file is dropped that could have been meant to deny something.

use std::collections::HashMap;

use serde::de::MapAccess;

use super::account::{Account, Right, Rights};
use super::yaml::{Fault, Items, List, Scalar};
use crate::rocketmq::topics::RETRY_PREFIX;

const FILE_KEYS: [&str; 3] = ["accounts", "globalWhiteRemoteAddresses", "dataVersion"];
const VERSION_KEYS: [&str; 3] = ["counter", "timestamp", "stateVersion"];
/// The last is YAML's own, which takes in the values of another map.
const ACCOUNT_KEYS: [&str; 9] = [
    "accessKey",
    "secretKey",
    "admin",
    "defaultTopicPerm",
    "defaultGroupPerm",
    "topicPerms",
    "groupPerms",
    "whiteRemoteAddress",
    "<<",
];

/// What some files say together.
#[derive(Debug, Default)]
pub struct Content {
    /// By access key.
    pub accounts: HashMap<String, Account>,
    /// Whether one has the key `accounts`, though perhaps with an empty list.
    pub lists_accounts: bool,
    /// Whether one lists addresses whose requests a broker takes without a signature.
    pub has_white_list: bool,
}

impl Content {
    pub fn add_file(&mut self, bytes: &[u8]) -> Result<(), String> {
        let fault = Fault::default();
        fault.read(bytes, List(&fault, self))
    }
}

impl Items for Content {
    fn map<'de, M: MapAccess<'de>>(&mut self, mut map: M, fault: &Fault) -> Result<(), M::Error> {
        let mut seen = Vec::new();
        while let Some(key) = fault.next_key(&mut map, &FILE_KEYS, &mut seen)? {
            match key {
                "accounts" => map.next_value_seed(List(fault, &mut AccountList(self)))?,
                "globalWhiteRemoteAddresses" => {
                    map.next_value_seed(List(fault, &mut Addresses(&mut self.has_white_list)))?
                }
                _ => map.next_value_seed(List(fault, &mut DataVersion))?,
            }
        }
        self.lists_accounts |= seen.contains(&"accounts");
        Ok(())
    }
}

/// Addresses have no effect, and are read to find what has slipped under them. The flag says that there is one.
struct Addresses<'a>(&'a mut bool);

impl Items for Addresses<'_> {
    fn scalar(&mut self, address: &str) -> Result<(), String> {
        *self.0 |= !address.is_empty();
        no_permission(address)
    }
}

/// A broker's count of its changes to the file, which is read for the same reason.
struct DataVersion;

impl Items for DataVersion {
    fn map<'de, M: MapAccess<'de>>(&mut self, mut map: M, fault: &Fault) -> Result<(), M::Error> {
        let mut seen = Vec::new();
        while fault.next_key(&mut map, &VERSION_KEYS, &mut seen)?.is_some() {
            map.next_value_seed(Scalar(fault, no_permission))?;
        }
        Ok(())
    }
}

struct AccountList<'a>(&'a mut Content);

impl Items for AccountList<'_> {
    fn map<'de, M: MapAccess<'de>>(&mut self, map: M, fault: &Fault) -> Result<(), M::Error> {
        let mut draft = Draft::default();
        draft.map(map, fault)?;
        self.0.has_white_list |= draft.has_white_list;
        let account = draft.into_account().map_err(|text| fault.raise(text))?;
        // Which of two a broker takes depends on the order in which the filesystem lists its files.
        if self.0.accounts.get(&account.name).is_some_and(|earlier| *earlier != account) {
            return Err(fault.raise("this account has the accessKey of an earlier one".to_owned()));
        }
        self.0.accounts.insert(account.name.clone(), account);
        Ok(())
    }
}

/// An account, as far as it has been read.
#[derive(Default)]
struct Draft {
    name: Option<String>,
    secret: Option<String>,
    is_admin: Option<bool>,
    default_topic: Option<Rights>,
    default_group: Option<Rights>,
    topics: Option<Permissions>,
    groups: Option<Permissions>,
    has_white_list: bool,
}

impl Items for Draft {
    /// Fills in what the draft lacks. So a map's own values go before those that it takes in, as YAML has it.
    fn map<'de, M: MapAccess<'de>>(&mut self, mut map: M, fault: &Fault) -> Result<(), M::Error> {
        let mut merged = Self::default();
        let mut seen = Vec::new();
        while let Some(key) = fault.next_key(&mut map, &ACCOUNT_KEYS, &mut seen)? {
            match key {
                "accessKey" => fill(&mut self.name, map.next_value_seed(Scalar(fault, text))?),
                "secretKey" => fill(&mut self.secret, map.next_value_seed(Scalar(fault, text))?),
                "admin" => fill(&mut self.is_admin, map.next_value_seed(Scalar(fault, boolean))?),
                "defaultTopicPerm" => {
                    fill(&mut self.default_topic, map.next_value_seed(Scalar(fault, rights))?)
                }
                "defaultGroupPerm" => {
                    fill(&mut self.default_group, map.next_value_seed(Scalar(fault, rights))?)
                }
                "topicPerms" => fill(&mut self.topics, Permissions::read(&mut map, fault)?),
                "groupPerms" => fill(&mut self.groups, Permissions::read(&mut map, fault)?),
                "whiteRemoteAddress" => {
                    map.next_value_seed(List(fault, &mut Addresses(&mut self.has_white_list)))?
                }
                _ => map.next_value_seed(List(fault, &mut merged))?,
            }
        }
        self.name = self.name.take().or(merged.name);
        self.secret = self.secret.take().or(merged.secret);
        self.is_admin = self.is_admin.or(merged.is_admin);
        self.default_topic = self.default_topic.or(merged.default_topic);
        self.default_group = self.default_group.or(merged.default_group);
        self.topics = self.topics.take().or(merged.topics);
        self.groups = self.groups.take().or(merged.groups);
        Ok(())
    }
}

impl Draft {
    fn into_account(self) -> Result<Account, String> {
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let topics = self.topics.unwrap_or_default().0;
        let groups = self.groups.unwrap_or_default().0;
        for (group, _) in groups.iter().filter(|(_, rights)| !rights.include(Right::Subscribe)) {
            let retry_topic = [RETRY_PREFIX, group].concat();
            if topics.get(&retry_topic).is_some_and(|rights| rights.include(Right::Subscribe)) {
                return Err(format!(
                    "this account is denied group {group:.64}, but {retry_topic:.71} grants it"
                ));
            }
        }
        Ok(Account {
            name: given(self.name).ok_or("this account has no accessKey")?,
            secret: given(self.secret).ok_or("this account has no secretKey")?,
            is_admin: self.is_admin.unwrap_or(false),
            default_topic: self.default_topic.unwrap_or_default(),
            default_group: self.default_group.unwrap_or_default(),
            topics,
            groups,
        })
    }
}

/// Rights by the name of a topic or a group.
#[derive(Default)]
struct Permissions(HashMap<String, Rights>);

impl Permissions {
    fn read<'de, M: MapAccess<'de>>(map: &mut M, fault: &Fault) -> Result<Self, M::Error> {
        let mut permissions = Self::default();
        map.next_value_seed(List(fault, &mut permissions))?;
        Ok(permissions)
    }
}

impl Items for Permissions {
    fn scalar(&mut self, item: &str) -> Result<(), String> {
        let (name, granted) = item.split_once('=').ok_or("a permission has the form NAME=PUB|SUB")?;
        if name.starts_with('-') {
            return Err("a list's dash needs a space after it; if it is part of the name, write ' -NAME=…'"
                .to_owned());
        }
        let name = name.trim();
        let granted = rights(granted)?;
        // A broker's own topics may have a dot.
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"%|_-.".contains(&byte);
        if name.is_empty() || !name.bytes().all(is_legal) {
            return Err(format!(
                "no topic or group can be named {name:.64?}; a permission names one, without wildcards"
            ));
        }
        match self.0.insert(name.to_owned(), granted) {
            Some(earlier) if earlier != granted => Err(format!("{name:.64} has another permission already")),
            _ => Ok(()),
        }
    }
}

fn fill<T>(field: &mut Option<T>, value: T) {
    field.get_or_insert(value);
}

fn no_permission(text: &str) -> Result<(), String> {
    if text.contains('=') {
        return Err("a permission belongs under topicPerms or groupPerms".to_owned());
    }
    Ok(())
}

fn is_null(text: &str) -> bool {
    ["", "~", "null", "Null", "NULL"].contains(&text)
}

fn text(text: &str) -> Result<String, String> {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err("this is not UTF-8".to_owned());
    }
    Ok(if is_null(text) { String::new() } else { text.to_owned() })
}

/// A broker reads YAML 1.1, which has more words for these than today's.
fn boolean(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "y" | "1" => Ok(true),
        "false" | "no" | "off" | "n" | "0" | "" | "~" | "null" => Ok(false),
        _ => Err("admin is true or false".to_owned()),
    }
}

/// A broker takes any other text for DENY, which its writer may not have meant.
fn rights(text: &str) -> Result<Rights, String> {
    match text.trim() {
        "PUB" => Ok(Rights(Right::Publish as u8)),
        "SUB" => Ok(Rights(Right::Subscribe as u8)),
        "PUB|SUB" | "SUB|PUB" => Ok(Rights(Right::Publish as u8 | Right::Subscribe as u8)),
        text if text.eq_ignore_ascii_case("DENY") || is_null(text) => Ok(Rights::default()),
        _ => Err("a permission is DENY, PUB, SUB or PUB|SUB, in capitals and without spaces".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "accounts:
  - accessKey: shop
    secretKey: 0012345678
    admin: false
    defaultTopicPerm: DENY
    defaultGroupPerm: SUB
    topicPerms:
      - t=PUB|SUB
";

    fn parse(bytes: impl AsRef<[u8]>) -> Result<HashMap<String, Account>, String> {
        let mut content = Content::default();
        content.add_file(bytes.as_ref())?;
        Ok(content.accounts)
    }

    #[test]
    fn ordinary_spellings_give_the_same_accounts() {
        let clean = parse(CLEAN).unwrap();
        assert_eq!(clean["shop"].secret, "0012345678");
        assert!(clean["shop"].may_use_topic("t", Right::Publish) && !clean["shop"].is_admin);
        for (from, to) in [
            ("\n", "\r\n"),
            ("\n", "  \n\n"),
            ("\n", " # a note\n"),
            ("accounts:", "\u{FEFF}---\nglobalWhiteRemoteAddresses:\naccounts:"),
            ("accounts:", "globalWhiteRemoteAddresses:\n- 10.10.103.*\n- 192.168.0.{1,2}\naccounts:"),
            ("admin: false", "whiteRemoteAddress: 192.168.1.*"),
            ("accounts:", "dataVersion:\n- {counter: 1, timestamp: 2}\naccounts:"),
            ("0012345678", "'0012345678'\n    whiteRemoteAddress:\n    groupPerms:"),
            ("false", "No"),
            ("false", "\"off\""),
            ("false", "null"),
            ("DENY", "deny"),
            ("DENY", ""),
            ("t=PUB|SUB", "t = SUB|PUB\n      -"),
            ("\n      - t=PUB|SUB", " [\n    t=PUB|SUB,\n    ]"),
            ("\n      - t=PUB|SUB", " t=PUB|SUB"),
            (
                "defaultGroupPerm: SUB",
                "<<: {defaultGroupPerm: SUB, defaultTopicPerm: PUB, topicPerms: [u=PUB]}",
            ),
        ] {
            assert_eq!(parse(CLEAN.replace(from, to)).as_ref(), Ok(&clean), "{to}");
        }
        let utf16 = "\u{FEFF}".encode_utf16().chain(CLEAN.encode_utf16()).flat_map(u16::to_le_bytes);
        assert_eq!(parse(Vec::from_iter(utf16)).as_ref(), Ok(&clean));
        assert_eq!(parse([b"# caf\xE9\n", CLEAN.as_bytes()].concat()), Ok(clean));
        for yes in ["True", "yes", "ON", "'true'"] {
            assert!(parse(CLEAN.replace("false", yes)).unwrap()["shop"].is_admin);
        }
        assert!(
            parse(CLEAN.replace("t=PUB|SUB", "' -t=PUB'")).unwrap()["shop"]
                .may_use_topic("-t", Right::Publish)
        );
        let anchored =
            CLEAN.replace("- accessKey", "- &shop\n    accessKey") + "  - {<<: *shop, accessKey: twin}";
        assert!(parse(anchored).unwrap()["twin"].may_use_topic("t", Right::Publish));
    }

    #[test]
    fn a_slip_is_named_with_its_line_and_no_secret() {
        for (from, to, expected) in [
            ("topicPerms", "topicPerm", "line 7: topicPerm is unknown"),
            ("topicPerms", "TopicPerms", "line 7: TopicPerms is unknown"),
            ("    topicPerms", "topicPerms", "line 7: topicPerms is unknown"),
            ("accounts", "account", "line 1: account is unknown"),
            ("admin: false", "topicPerms: [t=DENY]", "line 7: topicPerms is given twice"),
            ("false", "maybe", "line 4: admin is true or false"),
            ("PUB|SUB", "pub|sub", "line 8: a permission is DENY, PUB"),
            ("t=", "t*=", "line 8: no topic or group can be named \"t*\""),
            ("- t=", "-t=", "line 8: a list's dash needs a space"),
            ("topicPerms", "whiteRemoteAddress", "line 8: a permission belongs under"),
            ("topicPerms", "whiteRemoteAddress:\n      topicPerms", "line 8: no name with a colon"),
            ("    topicPerms", "globalWhiteRemoteAddresses", "line 8: a permission belongs under"),
            ("    topicPerms", "dataVersion:\n    topicPerms", "line 8: topicPerms is unknown"),
            (
                "t=PUB|SUB",
                "'%RETRY%g=SUB'\n    groupPerms: [g=DENY]",
                "line 2: this account is denied group g",
            ),
            ("t=", "t: ", "line 8: no name with a colon"),
            ("t=", "t=DENY\n      - t=", "line 9: t has another permission"),
            ("    secretKey: 0012345678\n", "", "line 2: this account has no secretKey"),
            ("secretKey: ", "secretKey:", "line "),
            ("admin: false", "<<: {secretKey:0012345678}", "line 4"),
            (
                "t=PUB|SUB",
                "t=PUB\n  - {accessKey: shop, secretKey: other}",
                "line 9: this account has the accessKey",
            ),
            ("    topicPerms", "---\n    topicPerms", "one document"),
        ] {
            let error = parse(CLEAN.replace(from, to)).unwrap_err();
            assert!(error.contains(expected) && !error.contains("12345678"), "{to}: {error}");
        }
    }
}
