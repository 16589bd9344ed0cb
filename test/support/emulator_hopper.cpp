// Hopper's barriers, copy engine and tensor cores, for emulator_runtime.cpp.
//
// Work that is asynchronous on a GPU happens here at the last moment: a copy when its barrier is
// awaited, a product when it is finished. A copy spoils its destination as soon as it is asked for.
// So a missing wait, or a stage that is given back too soon, changes the result.

struct Barrier { unsigned char parity, unused; unsigned count : 12, pending : 12; int bytes : 24; }
    __attribute__((packed));
struct Copy { TensorMap map; int x, y, z; char *box; Barrier *barrier; unsigned thread; };
struct Queue { Product products[40]; int groups[40], count, committed; };

static Copy copies[1024];
static int copy_count;
static Queue queues[MOST_THREADS];
static struct Meeting { int arrived, turn; } meetings[16];

static void reset_hopper(int threads) {
    copy_count = 0;
    memset(meetings, 0, sizeof meetings);
    for (int i = 0; i < threads; i++) queues[i].count = queues[i].committed = 0;
}

static Word swizzle(Word offset) { return offset ^ (offset >> 3 & 0x70); }

static void run_copy(Copy &copy) {
    const TensorMap &map = copy.map;
    for (Word line = 0; line < map.box[1]; line++)
        for (Word i = 0; i < map.box[0]; i++) {
            Word x = copy.x + i, y = copy.y + line, z = copy.z;
            char *shared = (char *)swizzle((Word)copy.box + line * 128 + i * map.itemsize);
            char *global = (char *)map.address + x * map.itemsize + y * map.strides[0] + z * map.strides[1];
            bool inside = x < map.sizes[0] && y < map.sizes[1] && z < map.sizes[2];
            if (inside && !copy.barrier) *(float *)global += *(float *)shared;
            else if (inside) memcpy(shared, global, map.itemsize);
            else if (copy.barrier) memset(shared, 0, map.itemsize);
        }
}

static void queue_copy(const TensorMap &map, int x, int y, int z, char *box, Barrier *barrier) {
    long bytes = 128 * map.box[1], offset = box - emulator_dynamic_shared;
    if (offset % 1024 || offset + bytes > launch.shared_bytes || x * map.itemsize % 16)
        emulator_fault("a box that is misaligned, or outside shared memory");
    if (Word(x) < map.sizes[0] && Word(y) < map.sizes[1] && Word(z) < map.sizes[2]) {
        Word right = x + map.box[0] < map.sizes[0] ? x + map.box[0] : map.sizes[0];
        Word bottom = y + map.box[1] < map.sizes[1] ? y + map.box[1] : map.sizes[1];
        Word end = right * map.itemsize + (bottom - 1) * map.strides[0] + z * map.strides[1];
        check(map.address + end - 1, 1, barrier ? "read" : "write");
    }
    if (copy_count == 1024) emulator_fault("too many copies in flight");
    if (barrier) memset(box, 0xff, bytes);
    copies[copy_count++] = {map, x, y, z, box, barrier, threadIdx.x};
}

template <class Test> static void run_copies(Test due) {
    int kept = 0;
    for (int i = 0; i < copy_count; i++)
        if (due(copies[i])) run_copy(copies[i]);
        else copies[kept++] = copies[i];
    copy_count = kept;
}

// Ends the barrier's phase, if everything that it waits for has been asked for.
static void settle(Barrier *barrier) {
    if (barrier->pending) return;
    long bytes = 0;
    for (int i = 0; i < copy_count; i++)
        if (copies[i].barrier == barrier) bytes += 128 * copies[i].map.box[1];
    if (bytes != barrier->bytes) return;
    if (bytes) run_copies([&](Copy &copy) { return copy.barrier == barrier; });
    barrier->parity ^= 1, barrier->pending = barrier->count, barrier->bytes = 0;
}

static void arrive_at(Barrier *barrier, int bytes) {
    settle(barrier);
    if (!barrier->pending || barrier->unused) emulator_fault("an arrival that no barrier expects");
    barrier->pending--, barrier->bytes += bytes;
}

// The kinds of one operand are those of tiles.h, with 3 for e4m3 and 4 for e5m2.
static int size_of(int kind) { return kind > 2 ? 1 : kind == 2 ? 4 : 2; }

static float widen(unsigned bits, int kind) {
    if (kind == 4) return widen(bits << 8, 0);
    if (kind == 3) return widen(~bits & 0x7f ? (bits & 0x80) << 8 | (bits & 0x7f) << 7 : 0x7e00, 0) * 256;
    if (kind == 0) return __builtin_bit_cast(_Float16, (unsigned short)bits);
    return __builtin_bit_cast(float, kind == 1 ? bits << 16 : bits & -0x2000);
}

// One line of an operand in shared memory, along the summed axis.
static void read_line(float *values, Word tile, int line, bool flipped, int kind) {
    int size = size_of(kind);
    Word start = (tile & 0x3fff) << 4, across = (tile >> 16 & 0x3fff) << 4;
    for (int k = 0; k < 32 / size; k++) {
        Word at = flipped ? line / 64 * across + k * 128 + line % 64 * 2 : line * 128 + k * size;
        if ((at = swizzle(start + at)) >= Word(launch.shared_bytes))
            emulator_fault("a product that reads outside shared memory");
        unsigned bits = 0;
        for (int i = 0; i < size; i++) bits |= (unsigned char)emulator_dynamic_shared[at + i] << 8 * i;
        values[k] = widen(bits, kind);
    }
}

// FP8 products and the sum so far are cut off 13 bits below the leading bit of the largest.
static float narrow_sum(float sum, const float *left, const float *right) {
    float largest = __builtin_fabsf(sum), exact = sum;
    for (int k = 0; k < 32; k++) {
        float term = left[k] * right[k], size = __builtin_fabsf(term);
        exact += term, largest = size > largest ? size : largest;
    }
    if (!largest || !__builtin_isfinite(exact)) return exact;
    float unit = __builtin_bit_cast(float, __builtin_bit_cast(unsigned, largest) & 0x7f800000) / 8192;
    int total = sum / unit;
    for (int k = 0; k < 32; k++) total += int(left[k] * right[k] / unit);
    return total * unit;
}

static void run_product(Product &p) {
    int lane = threadIdx.x % 32, depth = 32 / size_of(p.kind);
    int first = p.kind > 2 ? 3 + (p.kind - 3) / 2 : p.kind, second = p.kind > 2 ? 3 + (p.kind - 3) % 2 : p.kind;
    float left[2][32], right[32];
    for (int r = 0; r < 2; r++) {
        if (!p.registers) read_line(left[r], p.a, threadIdx.x % 128 / 32 * 16 + lane / 4 + 8 * r, p.flip_a, first);
        for (int k = 0; p.registers && k < 16; k++) left[r][k] = widen(p.rows[r][k / 2] >> k % 2 * 16 & 0xffff, p.kind);
    }
    for (int i = 0; p.registers && i < 4; i++)
        if (p.registers[i] != p.rows[i % 2][lane % 4 + i / 2 * 4])
            emulator_fault("a product's registers were changed before it finished");
    for (int i = 0; i < p.width / 4; i++) {
        read_line(right, p.b, i / 2 * 8 + lane % 4 * 2 + i % 2, p.flip_b, second);
        for (int r = 0; r < 2; r++) {
            float &sum = p.sums[i / 2 * 4 + 2 * r + i % 2], total = p.add ? sum : 0;
            if (p.kind > 2) total = narrow_sum(total, left[r], right);
            else for (int k = 0; k < depth; k++) total += left[r][k] * right[k];
            sum = total;
        }
    }
}

extern "C" {
unsigned shared_address(const void *at) { return (char *)at - emulator_dynamic_shared; }
void make_barrier(Word *barrier, int count) {
    check((Word)barrier, 8, "write");
    *(Barrier *)barrier = {0, 0, unsigned(count), unsigned(count), 0};
}
void arrive_expecting(Word *barrier, int bytes) { arrive_at((Barrier *)barrier, bytes); }
void await(Word *barrier, unsigned parity) {
    wait_until([](void *at, int parity) { return settle((Barrier *)at), ((Barrier *)at)->parity != parity; },
               barrier, parity);
}
void pass(int number, int threads) {
    Meeting &meeting = meetings[number];
    if (++meeting.arrived == threads) meeting = {0, meeting.turn + 1};
}
void meet(int number, int threads) {
    Meeting *meeting = &meetings[number];
    int turn = meeting->turn;
    pass(number, threads);
    wait_until([](void *at, int turn) { return ((Meeting *)at)->turn != turn; }, meeting, turn);
}
void fetch_box(char *to, const TensorMap &map, int x, int y, int z, Word *barrier) {
    queue_copy(map, x, y, z, to, (Barrier *)barrier);
}
void add_box(const TensorMap &map, int x, int y, int z, char *from) { queue_copy(map, x, y, z, from, 0); }
void emulator_finish_boxes() {
    run_copies([](Copy &copy) { return !copy.barrier && copy.thread == threadIdx.x; });
}
void emulator_multiply(const Product &product) {
    Queue &queue = queues[threadIdx.x];
    if (queue.count == 40) emulator_fault("too many products in flight");
    queue.groups[queue.count] = queue.committed, queue.products[queue.count++] = product;
}
void commit_products() { queues[threadIdx.x].committed++; }
void emulator_finish_products(int left) {
    Queue &queue = queues[threadIdx.x];
    int kept = 0;
    for (int i = 0; i < queue.count; i++)
        if (queue.groups[i] < queue.committed - left) run_product(queue.products[i]);
        else queue.groups[kept] = queue.groups[i], queue.products[kept++] = queue.products[i];
    queue.count = kept;
}
}
