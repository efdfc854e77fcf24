//! Mode pages. None can be changed.

use crate::Reply;
use crate::cdb::{Cdb, number};
use crate::sense::{Outcome, Sense, ensure};
use bytes::BufMut;
use varve_volume::Profile;

const PAGES: [&[u8]; 4] = [
    // Error recovery.
    &[0x01, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    // Caching: no write cache, since every write is durable.
    &[0x08, 18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    // Control: a task set for each initiator, simple tasks in any order, and no limit on being busy.
    &[0x0a, 10, 0x22, 0x10, 0, 0, 0, 0, 0xff, 0xff, 0, 0],
    // Informational exceptions: off.
    &[0x1c, 10, 0x08, 0, 0, 0, 0, 0, 0, 0, 0, 0],
];
const ALL: u8 = 0x3f;
const TAKES_DPO_AND_FUA: u8 = 0x10;

pub fn sense(cdb: &Cdb, profile: &Profile) -> Outcome<Vec<u8>> {
    let (control, code, is_long) = (cdb.0[2] >> 6, cdb.0[2] & ALL, cdb.length() == 10 && cdb.has(1, 0x10));
    ensure(control != 3, Sense::CANNOT_SAVE)?;
    ensure(matches!(cdb.0[3], 0 | 0xff), Sense::bad_byte(3))?;
    ensure(code == ALL || PAGES.iter().any(|page| page[0] == code), Sense::bad_byte(2))?;
    let (sectors, mut body) = (profile.size_bytes / u64::from(profile.sector_bytes), vec![]);
    if !cdb.has(1, 0x08) {
        if is_long {
            body.put_u128(u128::from(sectors) << 64 | u128::from(profile.sector_bytes));
        } else {
            body.put_u64(sectors.min(u32::MAX.into()) << 32 | u64::from(profile.sector_bytes));
        }
    }
    let descriptor_bytes = body.len() as u8;
    for page in PAGES.into_iter().filter(|page| code == ALL || page[0] == code) {
        body.extend(page.iter().enumerate().map(|(at, &byte)| if control == 1 && at > 1 { 0 } else { byte }));
    }
    let length = body.len() as u8;
    let head: &[u8] = match cdb.length() {
        6 => &[length + 3, 0, TAKES_DPO_AND_FUA, descriptor_bytes],
        _ => &[0, length + 6, 0, TAKES_DPO_AND_FUA, (descriptor_bytes == 16).into(), 0, 0, descriptor_bytes],
    };
    Ok([head, &body].concat())
}

/// Succeeds if it asks for what is so already.
pub fn select(cdb: &Cdb, data: &[u8], profile: &Profile) -> Outcome {
    ensure(!cdb.has(1, 1), Sense::BAD_FIELD)?;
    let list = data.get(..cdb.data_bytes() as usize).ok_or(Sense::LIST_LENGTH)?;
    check_list(list, cdb.length() == 6, profile.sector_bytes).map(|()| Reply::took(cdb.data_bytes()))
}

fn check_list(list: &[u8], is_short: bool, sector_bytes: u32) -> Outcome<()> {
    if list.is_empty() {
        return Ok(());
    }
    let (head, rest) = list.split_at_checked(if is_short { 4 } else { 8 }).ok_or(Sense::LIST_LENGTH)?;
    let descriptor_bytes = number(&head[if is_short { 3 } else { 6 }..]) as usize;
    let (descriptor, mut pages) = rest.split_at_checked(descriptor_bytes).ok_or(Sense::LIST_LENGTH)?;
    ensure(
        descriptor.is_empty() || descriptor.ends_with(&sector_bytes.to_be_bytes()[1..]),
        Sense::BAD_PARAMETER,
    )?;
    while let Some(code) = pages.first() {
        let known = PAGES.into_iter().find(|page| page[0] == code & 0x7f).ok_or(Sense::BAD_PARAMETER)?;
        let (page, rest) = pages.split_at_checked(known.len()).ok_or(Sense::LIST_LENGTH)?;
        ensure(page[1..] == known[1..], Sense::BAD_PARAMETER)?;
        pages = rest;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pages_are_taken_as_they_are_and_refused_with_any_change() {
        let list = [&[0; 4][..], &PAGES.concat()].concat();
        assert_eq!(check_list(&list, true, 512), Ok(()));
        for at in 3..list.len() {
            let mut changed = list.clone();
            changed[at] ^= 0x04;
            assert!(check_list(&changed, true, 512).is_err(), "byte {at}");
        }
    }
}
