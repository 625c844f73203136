#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <functional>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "runtime/runtime.h"

namespace fuseline::runtime {
namespace {

void for_each(int64_t count, int64_t grain, int threads, std::function<void(int64_t)> body) {
  void* arguments[] = {&body};
  const Task task = [](void* const* given, int64_t begin, int64_t end, void*) {
    for (int64_t item = begin; item < end; ++item) (*static_cast<decltype(body)*>(given[0]))(item);
  };
  parallel_for(task, arguments, count, grain, threads);
}

void expect_each_item_once(int64_t count, int64_t grain, int threads) {
  std::vector<int> runs(count);
  for_each(count, grain, threads, [&](int64_t item) { ++runs[item]; });
  EXPECT_EQ(runs, std::vector<int>(count, 1));
}

TEST(ThreadPool, RunsEachItemOnce) {
  for (int round = 0; round < 2000; ++round)
    expect_each_item_once(round % 97, 1 + round % 5, 1 + round % 7);
}

TEST(ThreadPool, AStepOnManyThreadsSeesAllOfTheStepBefore) {
  constexpr int64_t kCount = 1000;
  std::vector<int64_t> before(kCount);
  std::vector<int64_t> after(kCount);
  for (int step = 1; step <= 300; ++step) {
    for_each(kCount, step % 3 == 0 ? 100 : 1, 64, [&](int64_t item) {
      after[item] = before[kCount - 1 - item] + 1;
      // With few cores, the workers get their turns only like this.
      if (item % 64 == 0) std::this_thread::yield();
    });
    ASSERT_EQ(after, std::vector<int64_t>(kCount, step));
    std::swap(before, after);
  }
}

TEST(ThreadPool, CutsAHugeCountIntoPiecesWithoutGaps) {
  std::atomic<int64_t> total = 0;
  void* arguments[] = {&total};
  const Task task = [](void* const* given, int64_t begin, int64_t end, void*) {
    *static_cast<std::atomic<int64_t>*>(given[0]) += end - begin;
  };
  parallel_for(task, arguments, INT64_MAX, 1, 2);
  EXPECT_EQ(total, INT64_MAX);
}

TEST(ThreadPool, OthersTakeOverTheShareOfAThreadThatIsStuck) {
  // The first item ends only once all others have, those of its own share among them.
  std::atomic<int> done = 0;
  for_each(6, 1, 2, [&](int64_t item) {
    while (item == 0 && done < 5) std::this_thread::sleep_for(std::chrono::microseconds(100));
    ++done;
  });
  EXPECT_EQ(done, 6);
}

TEST(ThreadPool, ASmallStepUsesFewThreads) {
  std::mutex mutex;
  std::set<std::thread::id> threads;
  for (int step = 0; step < 200; ++step) {
    for_each(30, 10, 64, [&](int64_t) {
      const std::lock_guard lock(mutex);
      threads.insert(std::this_thread::get_id());
    });
  }
  EXPECT_LE(threads.size(), 3);
}

TEST(ThreadPool, ServesSeveralCallersAtOnce) {
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      for (int round = 0; round < 500; ++round) expect_each_item_once(200, 3, 3);
    });
  }
}

TEST(ThreadPool, OneOfItsOwnEndsWhetherItsWorkersSpinOrSleep) {
  for (int round = 0; round < 50; ++round) {
    FuselinePool* pool = fuseline_open_pool(2 + round % 3, 1 << 20, 64);
    ASSERT_NE(pool, nullptr);
    std::vector<int> runs(round);
    void* arguments[] = {runs.data()};
    const Task task = [](void* const* given, int64_t begin, int64_t end, void*) {
      for (int64_t item = begin; item < end; ++item) ++static_cast<int*>(given[0])[item];
    };
    fuseline_share_work(pool, task, arguments, round, 2, nullptr);
    EXPECT_EQ(runs, std::vector<int>(round, 1));
    std::this_thread::sleep_for(std::chrono::milliseconds(round % 2));
    fuseline_close_pool(pool);
  }
}

TEST(ThreadPool, GivesEachThreadScratchMemoryOfItsOwn) {
  for (const int64_t count : {1000, 100'000, 10}) {
    std::vector<int64_t> own(count);
    Context context{.scratch = own.data(), .scratch_bytes = 8 * count, .threads = 4};
    static constexpr Task kTask = [](void* const* given, int64_t begin, int64_t, void* scratch) {
      const int64_t words = static_cast<Context*>(given[0])->scratch_bytes / 8;
      std::fill_n(static_cast<int64_t*>(scratch), words, begin);
      std::this_thread::yield();
      EXPECT_EQ(
          std::count(static_cast<int64_t*>(scratch), static_cast<int64_t*>(scratch) + words, begin),
          words);
    };
    const Entry entry = [](Context* given, void* const*, const int64_t*) {
      void* arguments[] = {given};
      given->launch(kTask, arguments, 200, 1);
      return 0;
    };
    call(entry, &context, nullptr, nullptr, false);
  }
}

TEST(ThreadPool, StartsTheHostsTeamOnceForACallOfManyJobs) {
  static int starts = 0;
  static constexpr FuselineTeam kTeam{[] { return 1; },
                                      [](void (*member)(void*, int), void* data, int threads) {
                                        ++starts;
                                        std::vector<std::jthread> others;
                                        for (int self = 1; self < threads; ++self)
                                          others.emplace_back(member, data, self);
                                        member(data, 0);
                                      }};
  static constexpr Task kTask = [](void* const* given, int64_t begin, int64_t end, void*) {
    for (int64_t item = begin; item < end; ++item) ++static_cast<int*>(given[1])[item];
  };
  const Entry entry = [](Context* given, void* const* runs, const int64_t*) {
    void* arguments[] = {given, runs[0]};
    for (int job = 0; job < 50; ++job) given->launch(kTask, arguments, 100, 1);
    return 0;
  };

  fuseline_offer_team(&kTeam);
  for (const bool expects_many_jobs : {true, false}) {
    std::vector<int> runs(100);
    void* arguments[] = {runs.data()};
    Context context{.threads = 3};
    starts = 0;
    call(entry, &context, arguments, nullptr, expects_many_jobs);
    EXPECT_EQ(runs, std::vector<int>(100, 50));
    EXPECT_EQ(starts, expects_many_jobs ? 1 : 50);
  }
  fuseline_offer_team(nullptr);
}

TEST(ThreadPool, LeavesSmallWorkOnTheCaller) {
  const std::thread::id caller = std::this_thread::get_id();
  for_each(1999, 1000, 8, [&](int64_t) { EXPECT_EQ(std::this_thread::get_id(), caller); });
}

TEST(ThreadPool, WorkersRoundAsTheCallerDoes) {
  expect_each_item_once(2, 1, 2);
  std::fesetround(FE_UPWARD);
  std::atomic<int> arrived = 0;
  for_each(2, 1, 2, [&](int64_t) {
    // Neither item ends before the other has begun, so they are on two threads.
    for (++arrived; arrived < 2;) std::this_thread::yield();
    const volatile float one = 1;
    EXPECT_GT(one + 1e-20F, 1);
  });
  std::fesetround(FE_TONEAREST);
}

}  // namespace
}  // namespace fuseline::runtime
