// Turns a job's number into a tile of rows, and the columns that those see. The rows are queries
// and the columns keys, except in the gradient of the keys, where it is the other way round.
#pragma once
#include "params.cuh"

namespace sdpa {

// Each 64 rows of queries are so many tokens of PACK heads, which share their keys.
constexpr int kTokensOf64 = 64 / PACK, kTokens = ROWS / PACK;

struct Span {
  int begin, end;
};

// Every mask is a band: row r sees the columns from r + low up to r + high.
struct Band {
  int rows, columns, low, high;

  // What any of the rows from `first` to `last` sees.
  Span seen_by_any(int first, int last) const {
    if (first < 0 || first >= rows) return {0, 0};
    return {clamp(first + low, 0, columns), clamp(min(last, rows - 1) + high, 0, columns)};
  }
  Span seen_by_all(int first, int last) const {
    return {max(last + low, 0), last < rows ? min(first + high, columns) : 0};
  }
  Band transposed() const { return {columns, rows, 1 - high, 1 - low}; }
};

struct Job {
  Band band;                         // it ends with the last column of this job
  int item, first_query, first_key;  // where the band lies in the arrays
  int key_head, member, part;        // `member` counts the heads of the key head's group
  int row, column, steps;
  Span stored;  // the rows that the results have. Keys outside their range are outside the band
  bool is_bad;

  static Job none() { return {{}, 0, 0, 0, 0, 0, 0, 0, 0, -1}; }
  bool exists() const { return steps >= 0; }
  int head(const Params& p) const { return key_head * int(p.group) + member; }
  float poison() const { return is_bad ? not_a_number() : 0; }

  void visit(Span span) {
    const bool sees = span.begin < span.end;
    column = sees ? span.begin : 0, band.columns = sees ? span.end : 0;
    steps = ceil_div(band.columns - column, COLUMNS);
  }
};

class Schedule {
  const Params& p_;
  bool has_bad_offsets_ = false;

  // The tokens after the last offset are one more sequence. After a bad offset, it has them all.
  int start_of(int sequence) const {
    if (sequence > p_.sequences) return p_.tokens;
    return sequence == 0 || has_bad_offsets_ ? 0 : p_.offsets.integer(sequence - 1, 0);
  }

  struct Place {
    int sequence, unit, tile, tiles;  // a unit is the heads, and the part, of one job
  };

  // One unit after another, so that L2 keeps what its tiles share. The last ones take turns
  // instead, so that the jobs which end the kernel are short.
  Place in_order(unsigned job, unsigned units, unsigned tiles) const {
    const unsigned last = clamp(ceil_div(p_.last_jobs, tiles), 1, units), early = units - last;
    if (job < early * tiles) return {0, int(job / tiles), int(job % tiles), int(tiles)};
    job -= early * tiles;
    return {0, int(early + job % last), int(job / last), int(tiles)};
  }

  // A packed sequence is given `spare` more tiles than end within it. So the number of its first
  // follows from its offset alone, and a tile too many is no job.
  Place place_of(unsigned job, unsigned units, unsigned tile_length, int spare) const {
    if (!p_.offsets.dtype) {
      const Place place = in_order(job, int(p_.items) * units, p_.tiles);
      return {int(place.unit / units), int(place.unit % units), place.tile, place.tiles};
    }
    int low = 0, high = p_.sequences + 1, first = 0, end = p_.tiles;
    for (const int wanted = job / units; high - low > 1;) {
      const int middle = (low + high) / 2, tile = start_of(middle) / tile_length + middle * spare;
      if (tile <= wanted)
        low = middle, first = tile;
      else
        high = middle, end = tile;
    }
    const Place place = in_order(job - first * units, units, end - first);
    return {low, place.unit, place.tile, place.tiles};
  }

  // Its band has the queries as rows, and `stored` is for the keys.
  Job job_in(int sequence) const {
    Job job{};
    int tokens = p_.tokens, keys = p_.keys;
    if (p_.offsets.dtype)
      job.first_query = start_of(sequence),
      tokens = keys = start_of(sequence + 1) - job.first_query;
    else
      job.item = sequence;
    int64_t start = 0, end = 0, position = 0;
    if (!p_.offsets.dtype || sequence < p_.sequences) {
      start = p_.key_start.integer(sequence, 0), end = p_.key_end.integer(sequence, keys);
      position = p_.query_start.integer(sequence, end - tokens);
    }
    job.is_bad = has_bad_offsets_ || start < 0 || start > end || end > keys;
    if (job.is_bad) start = end = 0;
    const auto within = [](int64_t value, int64_t bound) {
      return value < -bound ? -bound : value > bound ? bound : value;
    };
    position = within(position, 1l << 60) - start;
    job.band = {tokens, int(end - start), int(within(position - p_.before, 1 << 30)),
                int(within(position + p_.after + 1, 1 << 30))};
    job.first_key = job.first_query + start;
    job.stored = {int(-start), int(keys - start)};
    return job;
  }

 public:
  // For the whole block.
  explicit Schedule(const Params& p) : p_(p) {
    if (!p.offsets.dtype) return;
    bool is_bad = false;
    for (int i = threadIdx.x; i < p.sequences; i += THREADS) {
      const int64_t offset = p.offsets.integer(i, 0);
      is_bad |= offset < (i ? p.offsets.integer(i - 1, 0) : 0) || offset > p.tokens;
    }
    has_bad_offsets_ = __syncthreads_or(is_bad);
  }

  // The last tile of queries comes first, since under a causal mask it is the longest. A job has at
  // least one step, in which it may see nothing.
  Job of_queries(int number) const {
    const unsigned parts = p_.parts, packs = ceil_div(p_.group, PACK);
    const Place place = place_of(number, int(p_.key_heads) * packs * parts, kTokens, 1);
    Job job = job_in(place.sequence);
    job.row = (place.tiles - 1 - place.tile) * kTokens;
    if (job.row >= job.band.rows) return Job::none();
    const unsigned pack = place.unit / parts;
    job.key_head = pack / packs, job.member = pack % packs * PACK, job.part = place.unit % parts;
    Span span = job.band.seen_by_any(job.row, job.row + kTokens - 1);
    if (parts > 1) {
      const int each = round_up(ceil_div(max(span.end - span.begin, 0), parts), COLUMNS);
      span.begin += job.part * each, span.end = min(span.end, span.begin + each);
    }
    job.visit(span);
    job.steps = max(job.steps, 1);
    return job;
  }

  // The tiles cover all keys, and one begins where their range does. Each step is taken once for
  // each head of the job's part of the group.
  Job of_keys(int number) const {
    const unsigned parts = p_.parts;
    const Place place =
        place_of(number, int(p_.key_heads) * parts, ROWS, p_.key_start.dtype ? 2 : 1);
    Job job = job_in(place.sequence);
    job.row = (place.tile - ceil_div(-job.stored.begin, ROWS)) * ROWS;
    if (job.row >= job.stored.end) return Job::none();
    job.key_head = place.unit / parts, job.part = place.unit % parts;
    job.member = job.part * (unsigned(p_.group) / parts);
    job.band = job.band.transposed();
    job.visit(job.band.seen_by_any(job.row, job.row + ROWS - 1));
    return job;
  }
};

}  // namespace sdpa
