//! RocketMQ's plain accounts file, `plain_acl.yml`, and what each account may do.

use std::collections::HashMap;
use std::fmt;

use serde::Deserialize;

const RETRY_PREFIX: &str = "%RETRY%";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Publish = 1,
    Subscribe = 2,
}

/// A set of [`Right`]s. The default has none.
#[derive(Clone, Copy, Debug, Default)]
struct Rights(u8);

pub struct Account {
    pub name: String,
    pub secret: String,
    pub is_admin: bool,
    default_topic: Rights,
    default_group: Rights,
    topics: HashMap<String, Rights>,
    groups: HashMap<String, Rights>,
}

impl fmt::Debug for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Account").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Account {
    /// A group's retry topic goes with the group, and the right to consume in that covers writing to it.
    pub fn may_use_topic(&self, topic: &str, right: Right) -> bool {
        match topic.strip_prefix(RETRY_PREFIX) {
            Some(group) => self.may_use_group(group),
            None => self.has(self.topics.get(topic).unwrap_or(&self.default_topic), right),
        }
    }

    pub fn may_use_group(&self, group: &str) -> bool {
        self.has(self.groups.get(group).unwrap_or(&self.default_group), Right::Subscribe)
    }

    /// As in a broker, an administrator has every right, unless the account lists topics or groups.
    fn has(&self, rights: &Rights, right: Right) -> bool {
        (self.is_admin && self.topics.is_empty() && self.groups.is_empty()) || rights.0 & right as u8 != 0
    }
}

#[derive(Debug)]
pub struct AccountsFile {
    pub accounts: Vec<Account>,
    /// Whether it lists addresses whose requests a broker takes without a signature.
    pub has_white_list: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Content {
    global_white_remote_addresses: Option<Vec<String>>,
    accounts: Option<Vec<Entry>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    access_key: Option<String>,
    secret_key: Option<String>,
    white_remote_address: Option<String>,
    admin: Option<bool>,
    default_topic_perm: Option<String>,
    default_group_perm: Option<String>,
    topic_perms: Option<Vec<String>>,
    group_perms: Option<Vec<String>>,
}

/// No error quotes the file, since a slip can put a secret anywhere in it.
pub fn parse(bytes: &[u8]) -> Result<AccountsFile, String> {
    let bytes = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
    let content: Content = serde_yaml_ng::from_slice(bytes).map_err(|cause| match cause.location() {
        Some(at) => {
            format!("line {}, column {} is not what an accounts file has there", at.line(), at.column())
        }
        None => "it is not YAML in UTF-8".to_owned(),
    })?;
    let mut has_white_list = content.global_white_remote_addresses.is_some_and(|list| !list.is_empty());
    let mut accounts: Vec<Account> = Vec::new();
    for (number, entry) in (1..).zip(content.accounts.unwrap_or_default()) {
        has_white_list |= entry.white_remote_address.as_ref().is_some_and(|list| !list.is_empty());
        let account = account(entry).map_err(|fault| format!("account {number} {fault}"))?;
        if accounts.iter().any(|earlier| earlier.name == account.name) {
            return Err(format!("account {number} has the accessKey of an earlier one"));
        }
        accounts.push(account);
    }
    if accounts.is_empty() {
        return Err("it has no accounts".to_owned());
    }
    Ok(AccountsFile { accounts, has_white_list })
}

fn account(entry: Entry) -> Result<Account, &'static str> {
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    Ok(Account {
        name: given(entry.access_key).ok_or("has no accessKey")?,
        secret: given(entry.secret_key).ok_or("has no secretKey")?,
        is_admin: entry.admin.unwrap_or(false),
        default_topic: given(entry.default_topic_perm).map_or(Ok(Rights(0)), |text| rights(&text))?,
        default_group: given(entry.default_group_perm).map_or(Ok(Rights(0)), |text| rights(&text))?,
        topics: rights_by_name(entry.topic_perms)?,
        groups: rights_by_name(entry.group_perms)?,
    })
}

fn rights_by_name(list: Option<Vec<String>>) -> Result<HashMap<String, Rights>, &'static str> {
    let pair = |item: &String| {
        let (name, text) =
            item.split_once('=').ok_or("has a permission that is not of the form NAME=PUB|SUB")?;
        Ok((name.trim().to_owned(), rights(text)?))
    };
    list.iter().flatten().map(pair).collect()
}

fn rights(text: &str) -> Result<Rights, &'static str> {
    match text.trim() {
        "DENY" => Ok(Rights(0)),
        "PUB" => Ok(Rights(Right::Publish as u8)),
        "SUB" => Ok(Rights(Right::Subscribe as u8)),
        "PUB|SUB" | "SUB|PUB" => Ok(Rights(Right::Publish as u8 | Right::Subscribe as u8)),
        _ => Err("has a permission other than DENY, PUB, SUB and PUB|SUB"),
    }
}
