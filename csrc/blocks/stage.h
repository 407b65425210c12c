// A sweep runs as a graph of stages that pull rows of pixels from one another. A stage keeps a row
// only until its last reader has moved on, so what passes between stages never leaves the cache.
//
// Pixels lie `pitch` floats apart. A reader may load whole vectors of a pixel's channels, but the
// lanes past the last channel hold anything, and must never reach a real one.
#pragma once

#include <deque>

#include "program.h"

namespace stegfast {

// A rectangle of an image. It may reach past the image, where pixels are zero.
struct Window {
  Index top, bottom, left, right;

  Index height() const { return bottom - top; }
  Index width() const { return right - left; }
  bool empty() const { return bottom <= top || right <= left; }
  bool has_row(Index y) const { return y >= top && y < bottom; }
  Window aligned(Index to) const { return {top / to * to, round_up(bottom, to), left / to * to, round_up(right, to)}; }

  Window with(const Window& w) const {
    if (empty() || w.empty()) return empty() ? w : *this;
    return {std::min(top, w.top), std::max(bottom, w.bottom), std::min(left, w.left), std::max(right, w.right)};
  }
  Window within(const Shape& s) const {
    const Window w{std::max<Index>(top, 0), std::min(bottom, s.height), std::max<Index>(left, 0),
                   std::min(right, s.width)};
    return w.empty() ? Window{} : w;
  }
};

// A piece of one image, as fractions of its sides, so that it applies to maps of every size. Cuts
// fall on multiples of four, so that no Winograd tile belongs to two pieces.
struct Piece {
  Index image;
  Index first_band, last_band, bands, strip, strips;

  Window of(const Shape& s) const {
    auto cut = [](Index side, Index part, Index parts) { return 4 * (ceil_div(side, 4) * part / parts); };
    return Window{cut(s.height, first_band, bands), cut(s.height, last_band, bands), cut(s.width, strip, strips),
                  cut(s.width, strip + 1, strips)}
        .within(s);
  }
};

constexpr Index kOverhang = 64;  // floats that may be read or written past the end of a row

class Stage {
 public:
  Stage(Shape shape, Index pitch) : shape(shape), pitch(pitch) {}
  explicit Stage(Shape shape) : Stage(shape, shape.pitch()) {}
  virtual ~Stage() = default;

  // Starts on a piece, after all of the stage's readers have.
  void open(const Piece& piece) {
    floors_.swap(new_floors_), new_floors_.clear();
    image = piece.image, owned = piece.of(shape);
    stored_ = std::exchange(wanted_, {}).with(is_sink ? owned : Window{});
    inside = stored_.within(shape), next_ = inside.top;
    if (!inside.empty()) stored_ = stored_.with(open_inputs());
    rows_.resize(std::max<Index>(stored_.height(), 0));
    recycle(stored_.bottom, true);
    const Index length = (std::max<Index>(stored_.width(), 0) + kLanes) * pitch + kOverhang;
    if (length > row_length_) row_length_ = length, idle_.clear(), zeros_ = Buffer();
  }

  // Computes the rows above `end`.
  void advance(Index end) {
    while (next_ < end) {
      recycle(floors_.empty() ? next_ : *std::min_element(floors_.begin(), floors_.end()));
      const Index first = busy_.size();
      next_ += compute(next_);
      for (Index i = first; i < Index(busy_.size()); ++i) clear_margins(busy_[i].y);
    }
  }

  // Hands over the stage's sums, after the last piece.
  virtual void finish() {}

  const Shape shape;
  const Index pitch;
  bool is_sink = false;  // it writes or sums, and so has to cover `owned` whoever reads it
  Window owned{};        // the open piece; the pieces' windows overlap, but these do not

 protected:
  // Tells the inputs what `inside` needs of them. Returns the window that `compute` writes to.
  virtual Window open_inputs() = 0;

  // Fills `inside`'s part of one or more rows from y on, and returns how many.
  virtual Index compute(Index y) = 0;

  // Memory for row y, at column x.
  float* claim(Index y, Index x) {
    if (idle_.empty()) {
      // Rows start on different cache sets.
      idle_.push_back({0, Buffer(row_length_ + 256), 16 * (3 * Index(busy_.size()) % 16)});
    }
    Row& row = busy_.emplace_back(std::move(idle_.back()));
    idle_.pop_back();
    row.y = y, rows_[y - stored_.top] = row.memory + row.offset;
    return slot(y, x);
  }

  // Serves row y from memory that is already there. Only a window with no margins can.
  void borrow(Index y, const float* pixels) { rows_[y - stored_.top] = const_cast<float*>(pixels); }
  bool has_margins() const { return stored_.width() != inside.width(); }
  bool is_read() const { return !floors_.empty(); }

  Index image = 0;
  Window inside{};  // what is wanted of the image

 private:
  friend class Reader;
  struct Row {
    Index y;
    Buffer memory;
    Index offset;
  };

  float* slot(Index y, Index x) const { return rows_[y - stored_.top] + (x - stored_.left) * pitch; }

  const float* at(Index y, Index x) {
    if (!inside.has_row(y)) {
      if (!zeros_) zeros_ = Buffer::zeros(row_length_);
      return zeros_ + (x - stored_.left) * pitch;
    }
    if (y >= next_) advance(y + 1);
    return slot(y, x);
  }

  void recycle(Index floor, bool all = false) {
    for (; !busy_.empty() && (all || busy_.front().y < floor); busy_.pop_front())
      idle_.push_back(std::move(busy_.front()));
  }

  void clear_margins(Index y) {
    std::fill(slot(y, stored_.left), slot(y, inside.left), 0.f);
    std::fill(slot(y, inside.right), slot(y, stored_.right), 0.f);
  }

  Window wanted_{}, stored_{};
  std::vector<Index> floors_, new_floors_;  // for each reader, the first row that it may still ask for
  Index next_ = 0, row_length_ = 0;
  std::vector<float*> rows_;
  std::deque<Row> busy_;
  std::vector<Row> idle_;
  Buffer zeros_;
};

// One stage's view of another.
class Reader {
 public:
  Reader(Stage* stage = nullptr) : stage_(stage) {}
  explicit operator bool() const { return stage_; }
  Stage* get() const { return stage_; }
  const Stage* operator->() const { return stage_; }

  // The reader will go down this window, and look back fewer than `depth` rows.
  void open(const Window& window, Index depth = 1) {
    stage_->wanted_ = stage_->wanted_.with(window);
    place_ = stage_->new_floors_.size(), depth_ = depth;
    stage_->new_floors_.push_back(window.empty() ? stage_->shape.height : window.top);
  }

  // The pixel at (y, x), and after it the rest of the window's row.
  const float* at(Index y, Index x) const {
    Index& floor = stage_->floors_[place_];
    floor = std::max(floor, y - depth_ + 1);
    return stage_->at(y, x);
  }

 private:
  Stage* stage_;
  Index place_ = 0, depth_ = 1;
};

// One worker's stages, each after those that it reads.
class Graph {
 public:
  template <class T, class... Arguments>
  Stage* add(Arguments&&... arguments) {
    return stages_.emplace_back(std::make_unique<T>(std::forward<Arguments>(arguments)...)).get();
  }

  // Cuts a batch into strips narrow enough for the cache, and runs this worker's share of their rows.
  void run(Index images, Share share) {
    constexpr Index kStripWidth = 384;
    if (stages_.empty()) return;
    Index lowest = stages_[0]->shape.height, widest = 0;
    for (const auto& stage : stages_)
      lowest = std::min(lowest, stage->shape.height), widest = std::max(widest, stage->shape.width);
    const Index strips = ceil_div(widest, kStripWidth), bands = ceil_div(lowest, 4), total = images * strips * bands;
    for (Index band = share.begin(total); band < share.end(total);) {
      const Index first = band % bands, count = std::min(bands - first, share.end(total) - band);
      run({band / bands / strips, first, first + count, bands, band / bands % strips, strips});
      band += count;
    }
    for (const auto& stage : stages_) stage->finish();
  }

 private:
  // The sinks go down the piece side by side, so that none makes another's rows wait.
  void run(const Piece& piece) {
    Index turns = 0;
    for (auto stage = stages_.rbegin(); stage != stages_.rend(); ++stage) {
      (*stage)->open(piece);
      turns = std::max(turns, (*stage)->owned.height());
    }
    for (Index turn = 1; turn <= turns; ++turn) {
      for (auto stage = stages_.rbegin(); stage != stages_.rend(); ++stage) {
        const Window& owned = (*stage)->owned;
        if ((*stage)->is_sink && !owned.empty()) (*stage)->advance(owned.top + ceil_div(owned.height() * turn, turns));
      }
    }
  }

  std::vector<std::unique_ptr<Stage>> stages_;
};

}  // namespace stegfast
