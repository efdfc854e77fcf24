// The admin API's objects, as far as the dashboard reads them. Only the type checker loads this file.

/**
 * @typedef {"critical" | "warning" | "notice"} Severity
 * @typedef {"volume" | "share" | "bucket"} Kind
 * @typedef {"cluster-admin" | "tenant-admin" | "read-only"} Role
 * @typedef {{name: string | null, role: Role, tenant: string | null, version: string}} Identity
 * @typedef {{code: string, severity: Severity, message: string, advice: string}} Problem
 * @typedef {Problem & {unix: number, state: "raised" | "cleared"}} ClusterEvent
 * @typedef {{iops: number | null, bytes_per_second: number | null}} Rate
 * @typedef {{items: number, bytes: number}} Count
 * @typedef {{remaining_bytes: number, bytes_per_second: number | null, seconds_left: number | null}} Repair
 * @typedef {{done_bytes: number, total_bytes: number}} Progress
 *
 * @typedef {{
 *   health: {summary: string, problems: Problem[]}, protected: boolean, repair: Repair | null,
 *   node: number, nodes: ClusterNode[], drives: Drive[], pools: Pool[], scrub: Scrub,
 *   quorum: {held: boolean, voters: {up: boolean}[], voters_wanted: number} | null,
 *   raw_total_bytes: number, raw_used_bytes: number, grace_seconds: number, scrub_every_seconds: number | null,
 * }} Status
 *
 * @typedef {{
 *   id: number, name: string, rack: string | null, cores: number, client_address: string | null,
 *   up: boolean, controller: boolean, maintenance: boolean, draining: boolean, held_bytes: number,
 * }} ClusterNode
 *
 * @typedef {{
 *   id: number, node: number, path: string, class: string, trouble: string | null, slow: boolean,
 *   state: "up" | "draining" | "missing" | "failed" | "stalled" | "unreachable",
 *   size_bytes: number, used_bytes: number, held_bytes: number, bad_reads: number,
 * }} Drive
 *
 * @typedef {{
 *   running: boolean, checked_bytes: number, total_bytes: number, damaged: number, unrepaired: number,
 *   last_finished_unix: number | null,
 * }} Scrub
 *
 * @typedef {{
 *   name: string, protect: string, min: number, failure_domain: string, domains_up: number,
 *   failures_survived: number,
 *   stored_bytes: number, available_bytes: number, promised_bytes: number, full: boolean,
 *   degraded_bytes: number, unreachable_bytes: number, lost_blocks: number, converting_bytes: number,
 *   offline: string[], cache: {hit_rate: number | null} | null, ceph: {pool: string} | null,
 *   cold: {url: string} | null, outside_trouble: string | null, tiers: {class: string | null}[],
 * }} Pool
 *
 * @typedef {{name: string, size_bytes: number, count: Count, created_unix: number}} SnapshotInfo
 * @typedef {SnapshotInfo & {dataset: string, kind: Kind}} Snapshot
 *
 * @typedef {{
 *   name: string, kind: Kind, pool: string, tenant: string, online: boolean, flash: string,
 *   size_bytes: number, stored_bytes: number, count: Count, created_unix: number, rate: Rate,
 *   node: string | null, origin: string | null, allow: string[], snapshots: SnapshotInfo[], uris: string[],
 * }} Dataset
 *
 * @typedef {Dataset & {
 *   limit_bytes: number | null, holders: number,
 *   nfs: {address: string | null, read_only: boolean, root_squash: boolean},
 *   smb: {address: string | null, read_only: boolean, trouble: string | null} | null,
 *   keys: {name: string, read_only: boolean, created_unix: number}[],
 *   users: {name: string, uid: number, gid: number}[],
 * }} Share
 *
 * @typedef {{
 *   protocol: "iscsi" | "nvme", target: string, portals: string[], floating_portals: string[],
 *   sector_bytes: number, any_initiator: boolean, initiators: string[], chap_user: string | null,
 * }} Export
 *
 * @typedef {{
 *   name: string, email: string | null, quota_bytes: number | null, reserved_bytes: number | null,
 *   used_bytes: number | null, compression: string, dedupe: boolean, encrypt: boolean, rate: Rate,
 * }} Tenant
 * @typedef {Tenant & {stored_bytes: number, volumes: string[], shares: string[], buckets: string[]}} FullTenant
 *
 * @typedef {{
 *   logical_bytes: number, physical_bytes: number, raw_bytes: number,
 *   saved: {thin_bytes: number, clones_bytes: number, dedupe_bytes: number, compression_bytes: number},
 * }} Usage
 *
 * @typedef {{
 *   name: string, tenant: string, access_key: string, secret_key?: string, buckets: string[],
 *   read_only: boolean, s3_endpoint: string | null, s3_region: string, swift_user: string,
 * }} Key
 * @typedef {{name: string, role: Role, tenant: string | null, created_unix: number}} Token
 *
 * @typedef {{
 *   read_iops: number, write_iops: number, other_iops: number, read_bytes_per_second: number,
 *   write_bytes_per_second: number, latency_us: number | null, p99_us: number | null,
 * }} Load
 * @typedef {Load & {unix: number, raw_used_bytes: number, raw_total_bytes: number}} Sample
 * @typedef {{step_seconds: number, samples: Sample[]}} History
 * @typedef {{total: Load, datasets: (Load & {name: string, kind: Kind, tenant: string})[]}} Top
 *
 * @typedef {{
 *   subject: "pool" | "load" | "wear", name: string, used: number, days: number | null,
 *   soonest_days: number | null, latest_days: number | null, message: string,
 * }} Forecast
 * @typedef {{node: string | null, check: string, passed: boolean, message: string, fix: string | null}} Finding
 *
 * @typedef {{
 *   id: string, unix_ms: number, token: string | null, peer: string, method: string, path: string,
 *   request: string, status: number | null,
 * }} AuditEntry
 *
 * @typedef {{
 *   address: string, prefix_length: number, interface: string, node: string | null, held: boolean,
 * }} Address
 *
 * @typedef {{
 *   format: number, can_finish: boolean,
 *   nodes: {name: string, version: string | null, newest_format: number | null}[],
 * }} Upgrade
 */

export {};
