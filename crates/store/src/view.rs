//! A view is all of a store at one moment, and a [`Reader`] reads through one.
//!
//! Invariant: no piece is deleted while a view that names it is held. So a reader may wait as long
//! as it likes, and a bad cell is always the drive's fault.

use crate::cache::{Cache, Item};
use crate::catalog::{Catalog, Moment};
use crate::cell::{BATCH_CELLS, Wanted};
use crate::compress::decompress;
use crate::groups::{FIRST_BORN, Group, Groups, Holder};
use crate::hot::{HOT_BLOCKS, Hot};
use crate::index::{Layer, Page, Piece};
use crate::key::{Address, BLOCK_BYTES, Key};
use crate::media::Media;
use crate::table::{Birth, Chunk, chunk_of};
use crate::tree::{Blob, Role, Segment, Tree};
use futures_util::{StreamExt, stream};
use smallvec::{SmallVec, smallvec};
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_io::{Payload, Result, error, zeros};
use varve_pool::Layout;

/// How many device reads one request may have under way.
const READS_AT_ONCE: usize = 64;

#[derive(Clone, Default)]
pub struct View {
    /// Rises with each new view.
    pub serial: u64,
    /// Oldest first. Only the last can still be written.
    pub layers: Vec<Rc<Layer>>,
    pub tree: Rc<Tree>,
    /// The journal segments and grants on record. Upkeep leaves them alone.
    pub journal: BTreeMap<u64, Rc<Layout>>,
    pub catalog: Rc<Catalog>,
}

impl View {
    pub fn layout(&self, number: u64) -> Option<&Layout> {
        let listed = self.tree.segments.get(&number).map(|segment| &segment.layout);
        listed.or_else(|| self.journal.get(&number).map(|layout| &**layout))
    }
}

pub struct Reader<'a> {
    pub view: Rc<View>,
    pub media: &'a Media,
    pub cache: &'a Cache,
    /// Tells this opening of the store from all others in the cache.
    pub opening: u64,
}

/// Consecutive blocks that one read gives.
pub enum Part<'a> {
    Zeros {
        blocks: u64,
        is_hole: bool,
    },
    /// With a selection, the cells are one compressed group.
    Cells(&'a Layout, SmallVec<[Wanted; 1]>, Option<Selection>),
}

/// Consecutive blocks of a compressed group.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Selection {
    group: Group,
    skip: u32,
    blocks: u32,
}

pub type Parts<'a> = SmallVec<[Part<'a>; 1]>;

pub async fn read_blob(media: &Media, layout: &Layout, blob: Blob) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(blob.pages() as usize * BLOCK_BYTES);
    for wanted in blob.cells().collect::<Vec<_>>().chunks(BATCH_CELLS) {
        media
            .blocks(layout, media.segment_salt(layout), wanted)
            .await?
            .iter()
            .for_each(|block| bytes.extend_from_slice(block));
    }
    bytes.truncate(blob.bytes as usize);
    Ok(bytes)
}

impl Reader<'_> {
    pub async fn blob(&self, blob: Blob) -> Result<Vec<u8>> {
        read_blob(self.media, &self.view.tree.segments[&blob.segment].layout, blob).await
    }

    pub async fn page(&self, section: Blob, page: u32) -> Result<Rc<Page>> {
        let name = (self.opening, section.address(page));
        if let Some(Item::Page(page)) = self.cache.get(name) {
            return Ok(page);
        }
        let blob = Blob { slot: section.slot + page, bytes: BLOCK_BYTES as u32, ..section };
        let page = Rc::new(Page::parse(&Box::pin(self.blob(blob)).await?)?);
        self.cache.put(name, Item::Page(page.clone()));
        Ok(page)
    }

    pub async fn chunk(&self, number: u64) -> Result<Rc<Chunk>> {
        let Some(blob) = self.view.tree.chunks.get(&number) else { return Ok(Rc::default()) };
        let name = (self.opening, blob.address(0));
        if let Some(Item::Chunk(chunk)) = self.cache.get(name) {
            return Ok(chunk);
        }
        let chunk = Rc::new(Chunk::decode(&Box::pin(self.blob(*blob)).await?)?);
        self.cache.put(name, Item::Chunk(chunk.clone()));
        Ok(chunk)
    }

    /// Where a block lies now.
    async fn locate(&self, address: Address) -> Result<(&Layout, u32)> {
        let (segments, birth) = (&self.view.tree.segments, address.segment());
        if let Some(layout) = self.view.layout(birth) {
            return Ok((layout, address.slot()));
        }
        let place =
            |birth: &Birth| Some((&segments.get(&birth.home)?.layout, birth.moved_to(address.slot())?));
        let chunk = self.chunk(chunk_of(birth)).await?;
        chunk
            .0
            .get(&birth)
            .and_then(place)
            .ok_or_else(|| error!(Damaged, "the index names a block that is gone"))
    }

    pub async fn read(&self, key: Key, blocks: u64, moment: Moment) -> Result<Payload> {
        gather(self.media, &self.parts(key, blocks, moment).await?).await
    }

    /// They come from a search of this view.
    pub async fn read_pieces(&self, pieces: &[Piece]) -> Result<Payload> {
        gather(self.media, &self.parts_of(pieces).await?).await
    }

    pub async fn parts(&self, key: Key, blocks: u64, moment: Moment) -> Result<Parts<'_>> {
        self.parts_of(&self.search(key, blocks, moment, usize::MAX).await?.expect("there is no limit")).await
    }

    async fn parts_of(&self, pieces: &[Piece]) -> Result<Parts<'_>> {
        let mut parts = Parts::new();
        for piece in pieces {
            if !piece.address.is_stored() {
                parts.push(Part::Zeros { blocks: piece.blocks, is_hole: piece.address.is_hole() });
                continue;
            }
            // All of a piece is alive, so it lies together even after it has moved.
            let (layout, first) = self.locate(piece.address).await?;
            let groups = match self.view.tree.groups.contains_key(&layout.number) {
                true => Some(self.groups(layout.number).await?),
                false => None,
            };
            for (at, place) in (0..piece.blocks).zip(first..) {
                let address = piece.address.plus(at);
                let flushed = || groups.as_ref().map(|groups| groups.holder(place, address));
                let holder = self.unflushed_group(layout.number, place).map(Holder::Group).or_else(flushed);
                extend(
                    &mut parts,
                    layout,
                    place,
                    holder.unwrap_or(Holder::Cell(Wanted { slot: place, address })),
                );
            }
        }
        Ok(parts)
    }

    fn unflushed_group(&self, segment: u64, place: u32) -> Option<Group> {
        self.view.layers.iter().filter(|_| place >= FIRST_BORN).find_map(|layer| layer.group(segment, place))
    }

    /// Those that have been flushed.
    pub async fn groups(&self, segment: u64) -> Result<Rc<Groups>> {
        let Some(blob) = self.view.tree.groups.get(&segment) else { return Ok(Rc::default()) };
        let name = (self.opening, blob.address(0));
        if let Some(Item::Groups(groups)) = self.cache.get(name) {
            return Ok(groups);
        }
        let groups = Rc::new(Groups::parse(&Box::pin(self.blob(*blob)).await?)?);
        self.cache.put(name, Item::Groups(groups.clone()));
        Ok(groups)
    }

    pub fn salt_of(&self, segment: &Segment) -> u64 {
        if segment.role() == Role::Meta { self.media.segment_salt(&segment.layout) } else { self.media.salt }
    }

    /// A segment's living cells, in slot order.
    pub async fn living(&self, segment: &Segment) -> Result<Vec<Wanted>> {
        let (number, blocks) = (segment.layout.number, self.living_blocks(segment).await?);
        let mut cells = self.groups(number).await?.cells(number, &blocks);
        cells.sort_unstable_by_key(|cell| cell.slot);
        Ok(cells)
    }

    /// Each has its place for a slot, and they are in that order.
    pub async fn living_blocks(&self, segment: &Segment) -> Result<Vec<Wanted>> {
        let number = segment.layout.number;
        let mut cells = Vec::new();
        if segment.role() == Role::Meta {
            let blobs =
                self.view.tree.blobs().chain([self.view.tree.manifest]).filter(|blob| blob.segment == number);
            cells.extend(blobs.flat_map(Blob::cells));
            cells.sort_unstable_by_key(|cell| cell.slot);
            return Ok(cells);
        }
        for &born in segment.births.iter().chain((segment.role() == Role::Birth).then_some(&number)) {
            if let Some(birth) =
                self.chunk(chunk_of(born)).await?.0.get(&born).filter(|birth| birth.home == number)
            {
                cells.extend(
                    birth
                        .living()
                        .into_iter()
                        .map(|(was, slot)| Wanted { slot, address: Address::new(born, was) }),
                );
            }
        }
        assert_eq!(cells.len(), segment.live_cells as usize, "the table and the manifest agree");
        Ok(cells)
    }
}

pub async fn gather(media: &Media, parts: &[Part<'_>]) -> Result<Payload> {
    let blocks = |part: &Part| if let Part::Cells(_, cells, _) = part { cells.len() } else { 0 };
    let hot = media
        .hot
        .as_ref()
        .filter(|hot| hot.enabled.get() && parts.iter().map(blocks).sum::<usize>() <= HOT_BLOCKS);
    if let [part] = parts {
        return fetch(media, hot, part).await;
    }
    Box::pin(async {
        let mut payload = Payload::with_capacity(parts.len());
        let mut fetches = stream::iter(parts).map(|part| fetch(media, hot, part)).buffered(READS_AT_ONCE);
        while let Some(fetched) = fetches.next().await {
            // A few blocks would hold on to a buffer of up to twice their size.
            match fetched? {
                few if few.len() <= 4 && few[0].len() == BLOCK_BYTES => payload.push(few.concat().into()),
                many => payload.extend(many),
            }
        }
        Ok(payload)
    })
    .await
}

async fn fetch(media: &Media, hot: Option<&Hot>, part: &Part<'_>) -> Result<Payload> {
    match part {
        Part::Cells(layout, wanted, None) => fetch_cells(media, hot, layout, wanted).await,
        Part::Cells(layout, wanted, Some(selection)) => {
            Box::pin(unpack(media, hot, layout, wanted, *selection)).await
        }
        Part::Zeros { blocks, .. } => {
            let mut payload = Payload::new();
            zeros(&mut payload, *blocks as usize * BLOCK_BYTES);
            Ok(payload)
        }
    }
}

async fn fetch_cells(
    media: &Media,
    hot: Option<&Hot>,
    layout: &Layout,
    wanted: &[Wanted],
) -> Result<Payload> {
    match hot.filter(|_| media.pool.is_slow(layout)) {
        Some(hot) => Box::pin(hot.read(media, layout, wanted)).await,
        None => media.blocks(layout, media.salt, wanted).await,
    }
}

async fn unpack(
    media: &Media,
    hot: Option<&Hot>,
    layout: &Layout,
    wanted: &[Wanted],
    Selection { group, skip, blocks }: Selection,
) -> Result<Payload> {
    // Whoever reads a part of a group is likely to come for the rest.
    let (name, keeper) = (wanted[0].address, media.hot.as_ref().filter(|_| blocks < group.blocks));
    let text = match keeper.and_then(|keeper| keeper.unpacked(name)) {
        Some(text) => text,
        None => {
            let packed = fetch_cells(media, hot, layout, wanted).await?.concat();
            let text = decompress(group.codec(), &packed, group.blocks);
            let text = text.ok_or_else(|| error!(Damaged, "a compressed group cannot be unpacked"))?;
            keeper.inspect(|keeper| keeper.keep_unpacked(name, text.clone()));
            text
        }
    };
    let selected = &text[skip as usize * BLOCK_BYTES..][..blocks as usize * BLOCK_BYTES];
    // A few blocks must not hold on to the whole group.
    Ok(smallvec![if blocks < group.blocks { selected.to_vec().into() } else { text.clone() }])
}

/// Adds the block at a place to the last read, or starts another.
fn extend<'a>(parts: &mut Parts<'a>, layout: &'a Layout, place: u32, holder: Holder) {
    let last =
        parts.last_mut().filter(|part| matches!(part, Part::Cells(same, ..) if same.number == layout.number));
    match (holder, last) {
        (Holder::Cell(cell), Some(Part::Cells(_, cells, None))) if follows(cells, cell) => cells.push(cell),
        (Holder::Cell(cell), _) => parts.push(Part::Cells(layout, smallvec![cell], None)),
        (Holder::Group(group), Some(Part::Cells(_, _, Some(last))))
            if last.group == group && group.place + last.skip + last.blocks == place =>
        {
            last.blocks += 1
        }
        (Holder::Group(group), _) => {
            let selection = Selection { group, skip: place - group.place, blocks: 1 };
            parts.push(Part::Cells(layout, group.wanted(layout.number).collect(), Some(selection)))
        }
    }
}

/// Whether `cell` can join the same read. A frame's header may lie between the two.
fn follows(cells: &[Wanted], cell: Wanted) -> bool {
    cells.len() < BATCH_CELLS && matches!(cell.slot.checked_sub(cells[cells.len() - 1].slot), Some(1..=2))
}
